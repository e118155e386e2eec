"""TRL: the export to it, and a callback that drives its `GRPOTrainer` from inside."""
