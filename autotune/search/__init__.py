"""Sweeps: Optuna proposes, Ray Tune runs, and fresh seeds confirm."""
