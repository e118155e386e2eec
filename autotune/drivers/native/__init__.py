"""Drives our own trainer."""
