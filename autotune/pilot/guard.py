"""The step guard: it bounds how far one step moves the policy."""

import math
from dataclasses import dataclass

from autotune.pilot.actions import Action, act, note
from autotune.pilot.memory import Memory
from autotune.watchdog.config import GuardConfig
from autotune.watchdog.verdict import Severity, Verdict
from trainer.interface import Knobs

_RATES_KEPT = 256
# A rate has proved itself once this many steps have stood, with no lower one among the newest.
_PROVING_STEPS, _NEWEST_STEPS = 3, 16


def target_kl(policy_step: int, config: GuardConfig, memory: Memory) -> float:
    """The update KL to aim for in the step that brings the policy to `policy_step`.

    Adam's momentum averages the noise out of the gradient, but only once it has several to
    average. Judged by its first step, a good rate would look four times too large.
    """
    updates = max(policy_step - (memory.first_update or policy_step), 0) + 1
    left = config.momentum**updates
    return config.target_kl * (1 + left) / (1 - left)


@dataclass(frozen=True)
class Stride:
    """One step's size, beside the size that it should have had."""

    step: int
    update_kl: float
    target_kl: float

    def exceeds(self, times: float) -> bool:
        return not self.update_kl <= self.target_kl * times

    def verdict(self, times: float, severity: Severity) -> Verdict:
        limit = self.target_kl * times
        seen = f"update KL was {self.update_kl:.3g}, over the limit of {limit:.3g}"
        if not math.isfinite(self.update_kl):
            seen = "the step left the policy not finite"
        evidence = {"update_kl": self.update_kl, "limit": limit}
        return Verdict("step_guard", self.step, severity, seen, evidence)

    def resized(self, lr: float, config: GuardConfig) -> float:
        """The rate that would have hit the target.

        KL grows as the square of a small step. Past about one nat it grows only linearly.
        """
        if not math.isfinite(self.update_kl):
            return lr * config.deepest_cut
        scale = math.sqrt(self.target_kl / self.update_kl / max(self.update_kl, 1))
        return lr * max(scale, config.deepest_cut)


def undo(stride: Stride, knobs: Knobs, config: GuardConfig, memory: Memory) -> Action:
    verdict, before = stride.verdict(config.undo_above, "warning"), stride.step - 1
    memory.retries += 1
    if memory.retries > config.max_retries:
        done = f"stopped, since {config.max_retries} tries at ever smaller rates did no better"
        return act(verdict, "stop", done, restore_to=before)
    changes = {"lr": stride.resized(knobs.lr, config)}
    return act(verdict, "undo", "undid the step", knobs, changes, restore_to=before)


def trim(stride: Stride, knobs: Knobs, config: GuardConfig, memory: Memory) -> list[Action]:
    """After a step that stands: report a retry, then cut the rate or let it climb."""
    actions, moved, proven = [], stride.update_kl, _proven_rate(memory)
    if memory.retries:
        seen = f"the retry on the same rollouts worked, with an update KL of {moved:.3g}"
        actions.append(note(Verdict("step_guard", stride.step, "note", seen, {"update_kl": moved})))
    memory.retries = 0
    memory.rates = [*memory.rates[-_RATES_KEPT:], knobs.lr]
    memory.last_update_kl = moved
    # Update KL is a noisy estimate, so one long stride is no reason to slow a good run.
    long = stride.exceeds(config.cut_above)
    again, memory.long_stride = long and memory.long_stride, long

    assert memory.configured is not None
    ceiling = memory.lr_ceiling or memory.configured.lr * config.max_lr_factor
    if stride.exceeds(config.undo_above):
        verdict = stride.verdict(config.undo_above, "warning")
        changes = {"lr": stride.resized(knobs.lr, config)}
        actions.append(act(verdict, "adjust", "skipped any remaining mini-batches", knobs, changes))
    elif again:
        verdict = stride.verdict(config.cut_above, "note")
        actions.append(act(verdict, "adjust", "", knobs, {"lr": knobs.lr / config.cut_by}))
    elif (back := min(proven, ceiling)) > knobs.lr:
        seen = "the steps before the undone one were within their limits, so its batch was at fault"
        verdict = Verdict("step_room", stride.step, "note", seen, {"update_kl": moved})
        actions.append(act(verdict, "adjust", "", knobs, {"lr": back}))
    # A step of exactly zero taught nothing, and so says nothing about the rate.
    elif moved > 0 and not stride.exceeds(config.climb_below) and knobs.lr < ceiling:
        seen = f"update KL was only {moved:.2g}, for a target of {stride.target_kl:.2g}"
        verdict = Verdict("step_room", stride.step, "note", seen, {"update_kl": moved})
        changes = {"lr": min(knobs.lr * config.climb_by, ceiling)}
        actions.append(act(verdict, "adjust", "", knobs, changes))
    return actions


def _proven_rate(memory: Memory) -> float:
    """The rate to go back to after a lone undone step, or 0.

    One odd batch says little about the rate, and the climb from a deep cut takes many steps. The
    retry's own rate joins the record, so a second undo soon afterwards keeps its cut.
    """
    lone = memory.retries == 1 and not memory.long_stride
    return min(memory.rates[-_NEWEST_STEPS:]) if lone and len(memory.rates) >= _PROVING_STEPS else 0
