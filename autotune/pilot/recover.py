"""Recover: go back to a better model, and take smaller steps from there."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.pilot.actions import Action, Changes, act
from autotune.pilot.state import Stateful
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs

SLOWER = 0.5
"""What a rollback multiplies the learning rate by."""


def onset(verdict: Verdict) -> int:
    return verdict.step if verdict.onset_step is None else verdict.onset_step


def from_cause(verdict: Verdict) -> Verdict:
    """Move the onset to the step that did the harm.

    A step's responses come from the weights that the step before it left.
    """
    if rule_named(verdict.rule).after_update and verdict.onset_step is not None:
        return verdict
    return replace(verdict, onset_step=max(onset(verdict) - 1, 1))


class Recovery(Stateful):
    rollbacks: int = 0
    last: tuple[int, int] | None = None
    """The step of the last rollback, and the one that it went back to."""

    def roll_back(
        self, verdict: Verdict, knobs: Knobs, changes: Changes, points: Sequence[int], *, sure: bool
    ) -> Action:
        """Return to the newest state from before the onset; or stop, with none or no budget.

        `sure` says that a comparison has shown that state to be better.
        """
        budget = self.config.recovery.max_rollbacks
        points = sorted(point for point in points if point < onset(verdict))
        if not points:
            return act(verdict, "stop", "stopped, with no earlier state to return to")
        if self.rollbacks >= budget:
            return act(verdict, "stop", f"stopped, since the budget of {budget} rollbacks is spent")
        if self.last and not sure and points[-1] <= self.last[0] and self.config.mode == "auto":
            # The trouble came straight back, and nothing shows the restored state to be free of it.
            points = [at for at in points if at < self.last[1]] or points[:1]
        done = f"rolled back to step {points[-1]}"
        return act(verdict, "rollback", done, knobs, changes, restore_to=points[-1])
