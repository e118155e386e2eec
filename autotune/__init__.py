"""Finds PPO and GRPO hyperparameters that learn, and keeps a run alive when they are wrong.

The names in `__all__` are the whole Python API. Every module beneath is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.outside.trl.callback import AutopilotCallback
    from autotune.search.api import StudyResult, load_study, sweep
    from autotune.verbs.evaluating import EvalResult, evaluate
    from autotune.verbs.training import RunResult, train
    from trainer.errors import InputError

__all__ = [
    "AutopilotCallback",
    "EvalResult",
    "InputError",
    "RunResult",
    "StudyResult",
    "evaluate",
    "load_study",
    "sweep",
    "train",
]

_HOMES = {
    "AutopilotCallback": "autotune.outside.trl.callback",
    "EvalResult": "autotune.verbs.evaluating",
    "InputError": "trainer.errors",
    "RunResult": "autotune.verbs.training",
    "StudyResult": "autotune.search.api",
    "evaluate": "autotune.verbs.evaluating",
    "load_study": "autotune.search.api",
    "sweep": "autotune.search.api",
    "train": "autotune.verbs.training",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `autotune --help` loads neither torch nor Ray."""
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
