"""Our search against random search and plain Optuna TPE, at a third of their steps."""
