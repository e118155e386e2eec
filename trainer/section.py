"""The base of every config section, and the facts that can be stated about a key.

A fact stands on the key's field: `path: Annotated[str, Is.BASIC, Is.PATH]`. On a section, it holds
for every key inside.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable settings that refuse unknown keys. Field docstrings become the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Is(Enum):
    BASIC = auto()
    """Most people need it. The reference lists every other key as advanced."""
    PATH = auto()
    """It may name files, which are looked for beside the config that names them."""
    CODE = auto()
    """It holds a built-in name or a `file.py:name`, whose file is looked for as a `PATH` is."""
    SECRET = auto()
    """It tends to hold a token, so reports and trackers leave it out."""
    FREE_ON_RESUME = auto()
    """It says where or how a run is computed, not what it learns."""
    PROBED = auto()
    """It changes how the starting model scores, so the probe's finding depends on it."""
    REWARD = auto()
    """It defines the raw reward, so scores under two of its values are on different scales."""
    PROMPTS = auto()
    """It chooses the held-out prompts, so scores under two of its values are of different tests."""
    SAMPLING = auto()
    """Held-out responses are sampled by it too, so it moves a score without any learning."""
    NOT_EXPORTED = auto()
    """It says how autotune watches or measures a run, so an export does not miss it."""


@dataclass(frozen=True)
class Inert:
    """The key has no effect in a run whose whole config satisfies `when`."""

    when: Callable[[Any], bool]
    reason: str
    only_here: bool = False
    """It may still matter to another trainer, so exports keep it."""
