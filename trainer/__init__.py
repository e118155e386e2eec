"""PPO and GRPO on Hugging Face causal models.

Tensor names end in their shape: B responses, T response positions, P prompt positions,
N tokens with the padding removed, H hidden units, V vocabulary.
"""
