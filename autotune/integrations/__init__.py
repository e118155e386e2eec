"""What we know of other trainers: a package for each."""
