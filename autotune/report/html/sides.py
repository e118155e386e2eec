"""A folder in a comparison, where it stands for the trial that its own answer speaks of."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.config import paths
from autotune.judge.compare import Estimate
from autotune.report import text
from autotune.report.configs import read_settings
from autotune.report.overview import Overview
from autotune.store.folder import INPUTS
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Rerun, TrialRecord


@dataclass(frozen=True)
class Side:
    name: str
    overview: Overview
    trial: TrialRecord
    rerun: Rerun | None
    settings: dict[str, str]
    """Not rounded, and a file with its fingerprint, or two that differ could look the same."""

    @property
    def score(self) -> float | None:
        return self.overview.test_score(self.trial)

    @cached_property
    def estimate(self) -> Estimate:
        """Of `score`. It has no prompts unless each run that it is the mean of recorded them."""
        study, confirmation = self.overview.folder, self.overview.confirmation
        if not (self.rerun and confirmation and isinstance(study, StudyFolder)):
            return _tested(self.score, self.overview.run(self.trial)) or Estimate(math.nan)
        found = []
        for seed, score in zip(self.rerun.seeds, self.rerun.test_scores, strict=True):
            # An earlier confirmation may have left runs of another length.
            lengths = "", f"-steps{confirmation.steps}"
            runs = (study.rerun(f"{self.trial.number:03d}{each}-seed{seed}") for each in lengths)
            found.append(_tested(score, *runs))
        whole = any(found) and found.count(None) == self.rerun.test_scores.count(None)
        return Estimate.over_seeds(found) if whole else Estimate(math.nan)


def _tested(score: float | None, *runs: RunFolder) -> Estimate | None:
    for test in filter(None, (run.read_held_out("test") for run in runs)):
        if score is not None and test.figures["score"] == score and test.by_prompt.get("score"):
            return Estimate(score, by_prompt=test.by_prompt["score"])
    return None


def sides_of(overviews: Sequence[Overview]) -> list[Side]:
    """Named with as many of their parents' names as it takes to tell them apart."""
    parts = [overview.folder.path.resolve().parts[1:] for overview in overviews]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(set(parts)):
            break
    return list(map(_side, names, overviews))


def _side(name: str, overview: Overview) -> Side:
    unstarted = TrialRecord(number=0, state="running", params={})
    trial = min(overview.trials, key=overview.rank, default=unstarted)
    run, settings = overview.run(trial), {}
    for key, value in (read_settings(run) | trial.params).items():
        shown = paths.last_part(key, value)
        if shown is not None:
            said = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
            settings[key] = text.printable(said)
    folder = overview.folder.path.resolve()
    # A trial's fingerprints are its study's, and do not tell if it ran before a change or after.
    home = folder if (folder / INPUTS).exists() else folder.parent.parent
    if inputs := RunFolder(home).forgiving().read_inputs():
        for key, fingerprint in inputs.fingerprints.items():
            mark = name if inputs.accepted and home != folder else fingerprint.digest[:8]
            settings[key] = f"{settings.get(key, '')} ({mark})"
    return Side(name, overview, trial, overview.rerun(trial), settings)
