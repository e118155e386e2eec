"""DeepSpeed-Chat: its log."""
