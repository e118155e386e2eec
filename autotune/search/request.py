"""The arguments of a sweep, from the command line or from Python."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.config import paths
from autotune.config.from_python import kept
from autotune.config.layers import parse_overrides
from autotune.config.loading import ConfigSource, Overrides, flatten
from autotune.config.search_space import load_search_space
from autotune.config.upgrades import same_defaults
from autotune.search.plan import Plan, make_plan
from autotune.store.study_folder import StudyFolder


@dataclass(frozen=True)
class SweepRequest:
    space: ConfigSource
    overrides: Overrides = ()
    study: Path | None = None
    trials: int | None = None
    budget: str | None = None
    confirm: bool = False
    preset: str | None = None
    address: str | None = None
    tries: Sequence[str] = ()

    @property
    def folder(self) -> StudyFolder:
        name = "space" if isinstance(self.space, Mapping) else Path(self.space).stem
        return StudyFolder(self.study or Path("studies", name))

    def plan(self) -> Plan:
        options = {"trials": self.trials, "budget": self.budget}
        overrides = self._overrides() | {k: v for k, v in options.items() if v is not None}
        space = load_search_space(self.space, overrides, self.preset)
        stored = self.folder.read_manifest().space if self.folder.exists() else {}
        if stored and not same_defaults(stored, flatten(space.base)):
            former = replace(space, former=True)
            space = former if same_defaults(stored, flatten(former.base)) else space
        return make_plan(space, confirm=self.confirm)

    def command(self) -> list[str]:
        """The command that repeats the sweep, without this machine's absolute paths."""
        if isinstance(self.space, Mapping):
            return []  # only Python can repeat it
        words = ["autotune", "sweep", os.path.relpath(self.space)]
        for key, value in self._overrides().items():
            if key == "accept_changes":
                continue  # it was meant for one change, not for every later one
            value = paths.relative(key, kept(value, self.folder.from_python_path), Path())
            words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
        options = {
            "--study": self.study and os.path.relpath(self.study),
            "--trials": self.trials,
            "--budget": self.budget,
            "--preset": self.preset,
            "--address": self.address,
        }
        for option, value in options.items():
            words += [] if value is None else [option, str(value)]
        return words + ["--confirm"] * self.confirm

    def _overrides(self) -> dict[str, object]:
        given = self.overrides
        return dict(given) if isinstance(given, Mapping) else parse_overrides(given)
