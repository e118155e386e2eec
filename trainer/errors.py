"""The errors that separate bad input and lost machines from a fault in the program."""


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and the fix."""


class WorkerLost(RuntimeError):
    """A worker died or hung. The learner is unusable: build another and load a checkpoint."""
