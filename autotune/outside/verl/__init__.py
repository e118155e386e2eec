"""verl: its launch scripts and the export to it."""
