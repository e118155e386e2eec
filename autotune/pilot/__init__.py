"""Turns verdicts into actions, with one driver for each kind of trainer."""
