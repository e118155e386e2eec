"""One file for each advantage estimator."""
