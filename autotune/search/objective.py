"""What ranks the trials, read from a run's folder with its noise."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from autotune.judge.compare import Estimate
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import HeldOut, RunResult
from autotune.watchdog.noise import bend_noise
from trainer.errors import InputError
from trainer.signals import Signals

_RECENT_STEPS = 20


@dataclass(frozen=True)
class Objective:
    name: str = "score"

    def during(self, run: RunFolder, signals: Signals) -> Estimate | None:
        """Of the policy that `signals` validated."""
        held_out = run.read_held_out("validation", signals.step) or HeldOut.of_signals(signals)
        return self._estimate(run, held_out)

    def returned(self, run: RunFolder, result: RunResult) -> Estimate | None:
        """Of the returned model, on the validation prompts."""
        if held_out := run.read_held_out("returned"):
            return self._estimate(run, held_out)
        # An outside trainer's run, a pruned one or one of release 0.1.0.
        step = result.steps if result.returned_step is None else result.returned_step
        logged = [s for s in run.read_metrics() if s.score is not None and s.step <= step]
        figures = HeldOut.of_signals(logged[-1]).figures if logged else {}
        figures |= {"score": result.score, "error/score": result.score_error}
        return self._estimate(run, HeldOut(step=step, moment="returned", figures=figures))

    def tested(self, run: RunFolder, result: RunResult) -> float | None:
        """Of the returned model, on the test prompts, if the run had any."""
        held_out = run.read_held_out("test")
        figures = held_out.figures if held_out else {"score": result.test_score}
        return figures.get(self._key(figures) or "")

    def check_measured(self, signals: Signals) -> None:
        """Refuse a name that the first validation does not know."""
        figures = HeldOut.of_signals(signals).figures
        if self._key(figures) is None:
            names = [k.removeprefix("val_") for k in figures if not k.startswith("error/")]
            raise InputError(f"`objective` is {self.name}, but a run measures {', '.join(names)}")

    def _key(self, keys: Collection[str]) -> str | None:
        name = self.name
        if name in keys:
            return name
        found = [k for k in (f"val_{name}", f"val_reward/{name}", f"score/{name}") if k in keys]
        if len(found) > 1:
            raise InputError(
                f"`objective` is {name}, which names both a reward component and a validation "
                f"set; write reward/{name} or score/{name}"
            )
        return next(iter(found), None)

    def _estimate(self, run: RunFolder, held_out: HeldOut) -> Estimate | None:
        key = self._key(held_out.figures)
        if key is None or (value := held_out.figures[key]) is None or not math.isfinite(value):
            return None
        error = held_out.figures.get(f"error/{key}")
        if error is None or not math.isfinite(error):
            error = _batch_noise(run, held_out.step)
        return Estimate(value, error, held_out.by_prompt.get(key, ()))


def _batch_noise(run: RunFolder, step: int) -> float:
    """Other trainers print no error. That of a training batch's mean reward stands in for it."""
    curve = zip(*run.read_curves(["reward"]).get("reward", ()), strict=True)
    recent = [value for at, value in curve if at <= step and math.isfinite(value)][-_RECENT_STEPS:]
    return bend_noise(recent)
