"""Rollbacks: where to, how many, and their probation."""

from dataclasses import replace

from autotune.pilot.actions import Action, Changes, Situation, act, note
from autotune.pilot.memory import Memory, Probation
from autotune.pilot.remedies import with_advice
from autotune.watchdog.config import RecoveryConfig
from autotune.watchdog.verdict import Verdict

_AFTER_THE_UPDATE = ("score_falling", "reward_hacking", "perplexity")
"""Rules that read validation, which sees a step's own weights."""


def onset(verdict: Verdict) -> int:
    return verdict.step if verdict.onset_step is None else verdict.onset_step


def from_cause(verdict: Verdict) -> Verdict:
    """Move the onset to the step that did the harm.

    A step's responses come from the weights that the step before it left.
    """
    if verdict.rule in _AFTER_THE_UPDATE and verdict.onset_step is not None:
        return verdict
    return replace(verdict, onset_step=max(onset(verdict) - 1, 1))


def roll_back(
    verdict: Verdict,
    now: Situation,
    changes: Changes,
    config: RecoveryConfig,
    memory: Memory,
) -> Action:
    """Return to the newest state from before the onset; or stop, if there is none or no budget."""
    verdict = with_advice(verdict)
    points = sorted(point for point in now.restore_points if point < onset(verdict))
    if not points:
        return act(verdict, "stop", "stopped, with no earlier state to return to")
    if memory.rollbacks >= config.max_rollbacks:
        spent = f"stopped, since the budget of {config.max_rollbacks} rollbacks is spent"
        return act(verdict, "stop", spent)
    failed = next((trial for trial in memory.probations if trial.restored_to is not None), None)
    if failed and now.examine is None and points[-1] <= failed.step:
        # The trouble came straight back, and nothing shows that the restored state is free of it.
        points = [at for at in points if at < (failed.restored_to or 0)] or points[:1]
    done = f"rolled back to step {points[-1]}"
    if failed:
        done = f"the remedy at step {failed.step} was not enough, so {done}"
    return act(verdict, "rollback", done, now.knobs, changes, restore_to=points[-1])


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
