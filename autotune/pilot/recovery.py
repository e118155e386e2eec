"""Rollbacks: where to, how many, and their probation."""

from dataclasses import replace

from autotune.pilot.actions import Action, Changes, Situation, act, note
from autotune.pilot.remedies import with_advice
from autotune.pilot.state import Stateful
from autotune.store.run_records import Record
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict


def onset(verdict: Verdict) -> int:
    return verdict.step if verdict.onset_step is None else verdict.onset_step


def from_cause(verdict: Verdict) -> Verdict:
    """Move the onset to the step that did the harm.

    A step's responses come from the weights that the step before it left.
    """
    if rule_named(verdict.rule).after_update and verdict.onset_step is not None:
        return verdict
    return replace(verdict, onset_step=max(onset(verdict) - 1, 1))


class Rollback(Record):
    rule: str
    step: int
    restored_to: int
    due_step: int
    """Its remedy has worked once the run has come as far again without an alarm."""


class Recovery(Stateful):
    rollbacks: int = 0
    probation: Rollback | None = None

    def roll_back(self, verdict: Verdict, now: Situation, changes: Changes) -> Action:
        """Return to the newest state from before the onset; or stop, with none or no budget."""
        verdict, budget, failed = (
            with_advice(verdict),
            self.config.recovery.max_rollbacks,
            self.probation,
        )
        points = sorted(point for point in now.restore_points if point < onset(verdict))
        if not points:
            return act(verdict, "stop", "stopped, with no earlier state to return to")
        if self.rollbacks >= budget:
            return act(verdict, "stop", f"stopped, since the budget of {budget} rollbacks is spent")
        if failed and now.examine is None and points[-1] <= failed.step:
            # The trouble came straight back, and nothing shows the restored state to be free of it.
            points = [at for at in points if at < failed.restored_to] or points[:1]
        done = f"rolled back to step {points[-1]}"
        if failed:
            done = f"the remedy at step {failed.step} was not enough, so {done}"
        return act(verdict, "rollback", done, now.knobs, changes, restore_to=points[-1])

    def begin(self, rule: str, step: int, point: int) -> None:
        self.rollbacks += 1
        if self.config.mode == "auto":
            due = step + max(self.config.recovery.probation_steps, step - point)
            self.probation = Rollback(rule=rule, step=step, restored_to=point, due_step=due)

    def conclude(self, step: int, *, run_ends: bool = False) -> list[Action]:
        """Report on a rollback whose probation is over, or is cut short by the end of the run."""
        trial = self.probation
        if trial is None or step < (trial.step + 1 if run_ends else trial.due_step):
            return []
        self.probation = None
        how = "held to the end" if run_ends else f"worked: no alarm in {step - trial.step} steps"
        return [note(Verdict(trial.rule, step, "note", f"the rollback at step {trial.step} {how}"))]
