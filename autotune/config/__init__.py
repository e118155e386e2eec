"""Run configs and search spaces: reading, presets, key aliases and preflight checks."""
