"""The fast path: a transformer over packed tokens, with no padding."""
