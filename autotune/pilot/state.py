"""How the parts of the pilot save what they remember. It survives rollbacks and resumes."""

from typing import Any

from pydantic import BaseModel, Field

from autotune.watchdog.config import WatchdogConfig


class Stateful(BaseModel):
    """Every field but `config` is saved."""

    config: WatchdogConfig = Field(exclude=True)


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 saved one record, `memory`. Each part takes its own fields from that."""
    if "memory" not in state:
        return state
    old = state["memory"]
    rollbacks = [trial for trial in old["probations"] if trial["restored_to"] is not None]
    return {
        "watchdog": state["watchdog"],
        "issued": old,
        "gate": old,
        "guard": old | {"last_was_large": old["long_stride"]},
        "adjuster": old | {"probations": [t for t in old["probations"] if t not in rollbacks]},
        "recovery": old | {"probation": next(iter(rollbacks), None)},
    }
