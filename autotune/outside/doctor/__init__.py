"""Diagnoses a training log, and says what to do about it."""
