"""Our own training loop, and the supervisor that performs the pilot's actions in any run."""
