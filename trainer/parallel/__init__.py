"""One trainer spread over several workers."""
