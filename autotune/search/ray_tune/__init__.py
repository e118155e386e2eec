"""All that the search knows of Ray Tune. `executor.run_jobs` is the way in."""
