"""From outcomes to the published figures."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev

from scipy import stats

from benchmarks.autopilot.cells import FAULTS, RATES, Cell
from benchmarks.autopilot.flying import Outcome

FAILED_BELOW = 0.25
"""A run has failed below this share of the tuned gain."""
BEST_CHECKPOINT = "best_checkpoint"
_EARLY_STEPS = 10

Key = tuple[str, str, str, int]
"""Task, algorithm, scenario and seed: what paired runs share."""


class Figures:
    def __init__(self, outcomes: Mapping[Cell, Outcome]) -> None:
        self._outcomes: dict[str, dict[Key, Outcome]] = {}
        self._gains: dict[str, dict[Key, float]] = {}
        for cell, outcome in outcomes.items():
            key = cell.task, cell.algorithm, cell.scenario, cell.seed
            self._outcomes.setdefault(cell.arm, {})[key] = outcome
            self._gains.setdefault(cell.arm, {})[key] = outcome.gain
            if outcome.best_checkpoint_gain is not None:
                self._gains.setdefault(BEST_CHECKPOINT, {})[key] = outcome.best_checkpoint_gain

    def report(self) -> dict[str, object]:
        return {
            "rows": self._rows(),
            "wrong_rate": {task: self._pooled(task, RATES) for task in self._tasks()},
            "faults": self._pooled("arithmetic", FAULTS),
            "faults_auto_minus_best_checkpoint": self._lead("arithmetic", FAULTS),
            "well_tuned": {task: self._well_tuned(task) for task in self._tasks()},
            "presets": self._presets(),
            "healthy_flag": self._healthy_flag(),
        }

    def _tasks(self) -> list[str]:
        return sorted({key[0] for key in self._gains["off"]})

    def _tuned_gain(self, key: Key) -> float:
        """The mean gain, without a watchdog, at the best rate for this task and algorithm."""
        return fmean(g for k, g in self._gains["off"].items() if k[:3] == (*key[:2], "tuned"))

    def _failed(self, gains: Mapping[Key, float]) -> int:
        return sum(gain < FAILED_BELOW * self._tuned_gain(key) for key, gain in gains.items())

    def _of(self, arm: str, task: str, scenarios: Iterable[str]) -> dict[Key, float]:
        gains = self._gains.get(arm, {})
        return {key: gain for key, gain in gains.items() if key[0] == task and key[2] in scenarios}

    def _rows(self) -> list[dict[str, object]]:
        rows = []
        for task, algorithm, scenario in dict.fromkeys(key[:3] for key in self._gains["off"]):
            row: dict[str, object] = {"task": task, "algorithm": algorithm, "scenario": scenario}
            for arm in self._gains:
                gains = {k: g for k, g in self._of(arm, task, [scenario]).items() if algorithm in k}
                if gains:
                    row[arm] = {**interval(list(gains.values())), "failed": self._failed(gains)}
            rows.append(row)
        return rows

    def _pooled(self, task: str, scenarios: Iterable[str]) -> dict[str, object]:
        """Each arm's gain as a share of the tuned gain, and its failures."""
        pooled = {}
        for arm in self._gains:
            if gains := self._of(arm, task, scenarios):
                shares = {key: gain / self._tuned_gain(key) for key, gain in gains.items()}
                pooled[arm] = {
                    **interval(_by_seed(shares)),
                    "runs": len(gains),
                    "failed": self._failed(gains),
                    "worst": round(min(shares.values()), 3),
                }
        return pooled

    def _lead(self, task: str, scenarios: Iterable[str]) -> dict[str, float | None]:
        auto, best = (self._of(arm, task, scenarios) for arm in ("auto", BEST_CHECKPOINT))
        return interval(_by_seed({key: auto[key] - best[key] for key in auto if key in best}))

    def _well_tuned(self, task: str) -> dict[str, object]:
        off, figures = self._of("off", task, ["tuned"]), {}
        for arm in ("auto", "early_stop", "table"):
            gains = {key: g for key, g in self._of(arm, task, ["tuned"]).items() if key in off}
            if gains:
                kept = {k: 1 + (g - off[k]) / self._tuned_gain(k) for k, g in gains.items()}
                actions = [self._outcomes[arm][key].actions for key in gains]
                figures[arm] = {
                    **interval(_by_seed(kept)),
                    "runs": len(gains),
                    "rolled_back": sum("rollback" in counts for counts in actions),
                    "undone_steps": sum(counts.get("undo", 0) for counts in actions),
                }
        return figures

    def _presets(self) -> dict[str, object]:
        figures = {}
        for arm in ("conservative", "aggressive"):
            if outcomes := self._outcomes.get(arm):
                early = {k: fmean(o.rewards[:_EARLY_STEPS]) for k, o in outcomes.items()}
                figures[arm] = {
                    "kl": interval(_by_seed({k: o.kl for k, o in outcomes.items()})),
                    "early_reward": interval(_by_seed(early)),
                    "gain": interval(_by_seed(self._gains[arm])),
                }
        return figures

    def _healthy_flag(self) -> dict[str, int]:
        """How the product's own verdict agrees with the benchmark's."""
        runs = [outcome for arm in self._outcomes.values() for outcome in arm.values()]
        return {
            "degenerate": sum(run.degenerate for run in runs),
            "degenerate_but_called_healthy": sum(r.degenerate and r.called_healthy for r in runs),
        }


def interval(values: Sequence[float]) -> dict[str, float | None]:
    """The mean, and the half-width of its 95% t interval."""
    count, margin = len(values), None
    if count > 1:
        margin = round(stats.t.ppf(0.975, count - 1) * stdev(values) / math.sqrt(count), 3)
    return {"mean": round(fmean(values), 3) if values else None, "margin": margin, "seeds": count}


def _by_seed(values: Mapping[Key, float]) -> list[float]:
    """Runs on one seed share their data and their luck, so each seed counts once."""
    seeds = sorted({key[3] for key in values})
    return [fmean(value for key, value in values.items() if key[3] == seed) for seed in seeds]
