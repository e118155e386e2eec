"""slime: its log."""
