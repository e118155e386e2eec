"""What a run saves and restores: snapshots, checkpoints and the place in the data."""
