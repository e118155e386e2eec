"""Run and study folders. No other code knows their format."""
