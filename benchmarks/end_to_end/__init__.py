"""The whole way to a good model: one run of ours against a search of Optuna's over TRL."""
