"""Built-in tasks: named sets of defaults, with the data that they need."""
