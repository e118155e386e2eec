"""A diagnosis in words: the same sentences for the terminal, JSON and the page."""
