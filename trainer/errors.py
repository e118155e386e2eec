"""The error that separates bad input from a fault in the program."""


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and the fix."""
