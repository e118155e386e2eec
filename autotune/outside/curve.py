"""Stands in for validation by a trainer's log alone, since we cannot sample from its policy."""

import math
from collections.abc import Sequence
from statistics import stdev

from autotune.config.run_config import RunConfig
from autotune.judge import curve
from autotune.pilot.pilot import from_cause
from autotune.run.protocols import Restorer, RunState
from autotune.store.run_records import RunResult
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals


class LoggedCurve:
    """The records that led to the current weights: none that a rollback discarded."""

    def __init__(self, config: RunConfig, restorer: Restorer, records: Sequence[Signals]) -> None:
        self._config, self._ranked_by = config.watchdog, config.outside.score
        self._restorer = restorer
        self._replay(records)

    def add(self, signals: Signals) -> None:
        self.records.append(signals)
        self._watchdog.observe(signals)

    def samples(self, step: int) -> tuple[()]:
        return ()

    def rewind(self, step: int, point: int) -> None:
        self._replay([record for record in self.records if record.step <= point])

    def choose(self, state: RunState) -> tuple[int, str] | None:
        records, problems = self.records, self.standing().problems
        if not problems and state.outcome != "stopped":
            return None
        onsets = (from_cause(alarm).onset for alarm in self._alarms())
        harm = min(state.step, state.onset_step or state.step, *onsets)
        for point in sorted(
            (at for at in self._restorer.restore_points if at < harm), reverse=True
        ):
            self.rewind(state.step, point)
            if not self.standing().problems:
                self._restorer.go_back(point)
                return point, problems[0] if problems else "the watchdog stopped the run"
        self._replay(records)
        return None

    def assess(self, state: RunState) -> RunResult:
        ended_well = state.outcome in ("completed", "cancelled")
        if ended_well and self._ranked_by == "auto" and self.standing().score is None:
            self._ranked_by = (
                "reward"  # By default verl validates before it trains, and never again.
            )
        policy = self.standing()
        if state.outcome == "stopped" and state.reason and state.weights_step == state.step:
            # `table` stops on thresholds of its own, which no detector need agree with.
            return policy.model_copy(update={"problems": policy.problems or [state.reason]})
        return policy

    @property
    def validates(self) -> bool:
        """Whether the score is the trainer's validation, and not its recent training reward."""
        if self._ranked_by == "auto":
            return any(record.score is not None for record in self.records)
        return self._ranked_by == "validation"

    def standing(self) -> RunResult:
        records, validated = self.records, self.validates
        first, last = curve.ends(records, validated=validated)
        problems, kls = [alarm.seen for alarm in self._alarms()], curve.values(records, "kl")
        sigmas = self._config.health.sigmas
        return RunResult(
            status="completed",
            initial_score=curve.mean(first),
            score=curve.mean(last),
            score_error=stdev(last) / math.sqrt(len(last)) if len(last) > 1 else None,
            # With no reference model, some trainers log a KL of exactly 0 however far they drift.
            kl=kls[-1] if any(kls) else None,
            problems=problems or curve.setbacks(records, sigmas, validated=validated),
            validated=validated,
            initial_named=_sets([record for record in records if record.policy_step == 0]),
            named=_sets([record for record in records if record.policy_step != 0]),
        )

    def _replay(self, records: Sequence[Signals]) -> None:
        self.records: list[Signals] = []
        # Health is judged in every mode, so it cannot rely on the pilot's own watchdog.
        self._watchdog = Watchdog(self._config)
        for signals in records:
            self.add(signals)

    def _alarms(self) -> list[Verdict]:
        return [v for v in self._watchdog.standing.values() if v.severity == "alarm"]


def validation_sets(signals: Signals) -> dict[str, float]:
    return {key: value for key, value in signals.named.items() if key.startswith("score/")}


def _sets(records: Sequence[Signals]) -> dict[str, float]:
    return next(filter(None, map(validation_sets, reversed(records))), {})
