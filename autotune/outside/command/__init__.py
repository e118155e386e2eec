"""Supervises a trainer that is not ours, through the `command` that starts it."""
