"""Our search against plain Optuna TPE, at a fifth of its steps."""
