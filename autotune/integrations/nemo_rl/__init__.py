"""NeMo-RL: its log."""
