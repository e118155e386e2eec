"""A training step, which `training_step.py` shows from top to bottom, and evaluation."""
