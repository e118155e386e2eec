"""Other trainers: exporting to them, supervising them, and reading their logs."""
