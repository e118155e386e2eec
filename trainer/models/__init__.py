"""Policies and critics over Hugging Face causal models."""
