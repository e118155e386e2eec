"""Where responses come from: sampling, vLLM or a file."""
