"""TRL: the export to it."""
