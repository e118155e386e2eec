"""Readers that turn training logs into signals."""
