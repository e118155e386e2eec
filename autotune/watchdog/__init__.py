"""Signals in, verdicts out. No torch, no I/O and no clock."""
