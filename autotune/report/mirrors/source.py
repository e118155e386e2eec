"""A trial as every tracker is shown it: parameters, curves, final figures and tags."""

import math
from collections import Counter
from collections.abc import Mapping

import xxhash
from pydantic_core import from_json

from autotune.report.configs import read_settings
from autotune.report.overview import Overview, outcome
from autotune.store import files
from autotune.store.run_records import Incident, RunResult
from autotune.store.study_records import TrialRecord


class Source:
    def __init__(self, overview: Overview, trial: TrialRecord) -> None:
        self.trial, self.run = trial, overview.run(trial)
        self.lines = list(files.read_lines(self.run.metrics_path))
        """Those of `metrics.jsonl`. Only the ones that a tracker lacks are ever parsed."""
        # A step's incidents are written before its metrics, so in this order none is missed.
        self.incidents = self.run.read_incidents()
        self.name = overview.name
        if overview.manifest:
            self.name = "-".join(filter(None, ["trial", f"{trial.number:03d}", trial.baseline]))
        self.params = read_settings(self.run) | trial.params
        self.final = _final(trial, self.run.read_result())
        self.tags = _tags(overview, trial, self.incidents)

    def digest_of(self, count: int, final: Mapping[str, float] | None = None) -> str:
        """Of the first `count` records, and of what else a tracker cannot take back."""
        return digest(self.params, "\n".join(self.lines[:count]), final or {})


def curves(line: str) -> tuple[int, dict[str, float]]:
    """A record's step and its metrics; none for a damaged line."""
    try:
        row = from_json(line)
        # MLflow's compare page opens on the first metric that it was sent.
        names = sorted(row, key="score".__ne__)
        values = {name: math.nan if row[name] is None else float(row[name]) for name in names}
        return int(values.pop("step")), values
    except (ValueError, TypeError, KeyError):
        return 0, {}


def digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(map(str, values)).encode(errors="replace"))


def _final(trial: TrialRecord, result: RunResult | None) -> dict[str, float]:
    if trial.state == "running":
        return {}
    start, end = trial.initial_test_score, trial.test_score
    figures = {
        "final_score": trial.score,
        "final_objective": trial.objective,
        "final_kl": trial.kl,
        "initial_test_score": start,
        "test_score": end,
        "test_gain": None if start is None or end is None else end - start,
        "equal_length_gain": result.equal_length_gain if result else None,
        "interventions": trial.interventions,
    }
    figures |= {f"test_{name}": v for name, v in (result.test_named if result else {}).items()}
    return {name: v for name, v in figures.items() if v is not None and math.isfinite(v)}


def _tags(overview: Overview, trial: TrialRecord, incidents: list[Incident]) -> dict[str, str]:
    acted = [incident for incident in incidents if incident.action != "note"]
    rules = Counter(incident.rule for incident in incidents)
    actions = Counter(incident.action for incident in acted)
    tags = {
        "state": trial.state,
        "outcome": outcome(trial),
        "healthy": {True: "true", False: "false", None: "unknown"}[trial.healthy],
        "incidents": ", ".join(f"{rule} ×{n}" for rule, n in rules.most_common()) or "none",
        "actions": ", ".join(f"{kind} ×{n}" for kind, n in actions.most_common()) or "none",
    }
    if overview.manifest:
        tags |= {"trial": str(trial.number), "best": str(trial == overview.best).lower()}
    optional = {"baseline": trial.baseline, "reason": trial.reason}
    optional |= {f"settled.{key}": str(value) for key, value in trial.settled.items()}
    return tags | {name: value for name, value in optional.items() if value}
