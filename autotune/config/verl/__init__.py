"""verl's keys, in which a config may be written."""
