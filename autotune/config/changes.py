"""Settings that change part of the way through a run, written as `STEP:KEY=VALUE`.

Population training and `autotune set` make such a schedule, and this is how a config repeats it.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from autotune.config.yaml_files import parse_yaml
from autotune.store.run_records import Value
from trainer.knobs import Knobs

KNOBS = {
    "actor.lr": "lr",
    "actor.entropy_coef": "entropy_coef",
    "actor.epochs": "epochs",
    "critic.lr": "critic_lr",
    "kl.coef": "kl_coef",
    "kl.target": "kl_target",
}
"""The numbers that can change, with their names in `Knobs`."""
CHANGEABLE = KNOBS | {
    "kl.controller": "kl_controller",
    "kl.estimator": "kl_estimator",
    "reward.clip": "reward_clip",
}

_MAY_BE_ZERO = ("actor.entropy_coef", "kl.coef")


@dataclass(frozen=True)
class Change:
    step: int
    """The new value holds from the step after this one."""
    key: str
    value: Any

    def __str__(self) -> str:
        return f"{self.step}:{self.key}={json.dumps(self.value)}"


def parse_changes(texts: Sequence[str]) -> list[Change]:
    """In the order of their steps. Raises `ValueError`, for pydantic to report."""
    return sorted(map(_parse, texts), key=lambda change: change.step)


def changed_knobs(texts: Sequence[str], step: int, knobs: Knobs) -> Knobs:
    """The knobs for the attempt that follows `step`."""
    due = {CHANGEABLE[c.key]: c.value for c in parse_changes(texts) if c.step == step}
    return replace(knobs, **due) if due else knobs


def final_values(params: dict[str, Value], texts: Sequence[str]) -> dict[str, Value]:
    return params | {change.key: change.value for change in parse_changes(texts)}


def _parse(text: str) -> Change:
    match = re.fullmatch(r"(\d+):([^=]+)=(.*)", text.replace(" ", ""))
    if not match:
        raise ValueError(f"write {text!r} as STEP:KEY=VALUE, such as 20:actor.lr=3e-4")
    key = match[2]
    if key not in CHANGEABLE:
        raise ValueError(f"{key} cannot change during a run; these can: {', '.join(CHANGEABLE)}")
    if key not in KNOBS:
        kind = TypeAdapter(Knobs.__annotations__[CHANGEABLE[key]])
        return Change(int(match[1]), key, kind.validate_python(parse_yaml(match[3], key)))
    whole, zero = key == "actor.epochs", key in _MAY_BE_ZERO
    with suppress(ValueError):
        value = int(match[3]) if whole else float(match[3])
        if math.isfinite(value) and (value >= 0 if zero else value > 0):
            return Change(int(match[1]), key, value)
    needed = f"a {'whole ' * whole}number {'of 0 or more' if zero else 'above 0'}"
    raise ValueError(f"{key} cannot become {match[3]!r}; it needs {needed}")
