"""Rollbacks: where to, how many, and their probation."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.pilot.actions import Action, Changes, act, note
from autotune.pilot.memory import Memory, Probation
from autotune.pilot.remedies import ADVICE
from autotune.watchdog.config import RecoveryConfig
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs


def onset(verdict: Verdict) -> int:
    return verdict.step if verdict.onset_step is None else verdict.onset_step


def roll_back(
    verdict: Verdict,
    restore_points: Sequence[int],
    knobs: Knobs,
    changes: Changes,
    config: RecoveryConfig,
    memory: Memory,
) -> Action:
    """Return to the newest state from before the onset; or stop, if there is none or no budget."""
    if advice := ADVICE.get(verdict.rule):
        verdict = replace(verdict, seen=f"{verdict.seen} ({advice})")
    points = sorted(point for point in restore_points if point < onset(verdict))
    if not points:
        return act(verdict, "stop", "stopped, with no earlier state to return to")
    if memory.rollbacks >= config.max_rollbacks:
        spent = f"stopped, since the budget of {config.max_rollbacks} rollbacks is spent"
        return act(verdict, "stop", spent)
    failed = next((trial for trial in memory.probations if trial.restored_to is not None), None)
    if failed and failed.restored_to == points[-1] and len(points) > 1:
        points.pop()  # The trouble came back, so that state may already carry it.
    done = f"rolled back to step {points[-1]}"
    if failed:
        done = f"the remedy at step {failed.step} was not enough, so {done}"
    return act(verdict, "rollback", done, knobs, changes, restore_to=points[-1])


def begin_probation(rollback: Action, config: RecoveryConfig, memory: Memory) -> None:
    """The remedy has worked once the run has come as far again without an alarm."""
    incident, point = rollback.incident, rollback.restore_to
    assert point is not None
    if incident.rule != "step_guard":
        memory.lr_ceiling = rollback.changes.get("lr", memory.lr_ceiling)
    due = incident.step + max(config.probation_steps, incident.step - point)
    memory.probations.append(
        Probation(rule=incident.rule, step=incident.step, due_step=due, restored_to=point)
    )


def end_probations(step: int, memory: Memory) -> list[Action]:
    """Report on a rollback whose probation the end of the run cut short."""
    return [
        note(
            Verdict(trial.rule, step, "note", f"the rollback at step {trial.step} held to the end")
        )
        for trial in memory.probations
        if trial.restored_to is not None and trial.step < step
    ]
