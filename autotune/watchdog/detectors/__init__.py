"""Rules that scale with the run's own noise."""
