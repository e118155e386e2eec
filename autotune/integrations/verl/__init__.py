"""verl: its keys, its launch scripts and the export to it."""
