"""Policies, critics and classifiers over Hugging Face models.

Shapes: B rows, T response positions, L positions of prompt and response together, N response
tokens of all rows (n: a chunk of them), M packed tokens, H hidden size, V vocabulary,
A attention heads, K key-value heads, D head size.
"""
