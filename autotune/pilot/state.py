"""How the parts of the pilot save what they remember. It survives rollbacks and resumes."""

from typing import Any

from pydantic import BaseModel, Field

from autotune.watchdog.config import WatchdogConfig


class Stateful(BaseModel):
    """Every field that is not excluded is saved."""

    config: WatchdogConfig = Field(exclude=True)


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases divided the pilot otherwise. Each part takes the fields that it knows."""
    if "pace" in state:
        return state
    parts = (part for name, part in state.items() if name != "watchdog")
    old = {name: value for part in parts for name, value in part.items()}
    old["overruled"] = "lr" in old["touched"]
    return {"watchdog": state["watchdog"], "memory": old, "pace": old, "recovery": old, "gate": old}
