"""Prompts and stored responses, read from files and split."""
