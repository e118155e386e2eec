"""Decides what to do about verdicts. It touches no weights, files or processes."""
