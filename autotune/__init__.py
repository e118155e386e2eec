"""Finds PPO and GRPO hyperparameters that learn, and keeps a run alive when they are wrong."""
