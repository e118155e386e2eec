"""From a config to the prompts, the model and the reward."""
