"""Compares models on held-out prompts, and says which are healthy and what they learned."""
