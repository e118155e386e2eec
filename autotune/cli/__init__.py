"""The `autotune` command: one small file for each subcommand."""
