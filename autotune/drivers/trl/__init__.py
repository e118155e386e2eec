"""Drives TRL's `GRPOTrainer` from inside, as a callback."""
