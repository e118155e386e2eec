"""The step guard: it bounds how far one step moves the policy."""

import math

from autotune.pilot.actions import Action, act, note
from autotune.pilot.memory import Memory
from autotune.watchdog.config import GuardConfig
from autotune.watchdog.verdict import Severity, Verdict
from trainer.interface import Knobs

_RATES_KEPT = 256


def undo_limit(config: GuardConfig) -> float:
    return config.target_kl * config.undo_above


def resized(lr: float, update_kl: float, config: GuardConfig) -> float:
    """The rate that would have hit the target. KL grows as the square of the step."""
    scale = math.sqrt(config.target_kl / update_kl) if math.isfinite(update_kl) else 0.0
    return lr * max(scale, config.deepest_cut)


def step_size(step: int, update_kl: float, limit: float, severity: Severity) -> Verdict:
    seen = f"the step moved the policy by a KL of {update_kl:.3g}, over the limit of {limit:g}"
    if not math.isfinite(update_kl):
        seen = "the step left the policy not finite"
    return Verdict("step_guard", step, severity, seen, {"update_kl": update_kl, "limit": limit})


def undo(step: int, update_kl: float, knobs: Knobs, config: GuardConfig, memory: Memory) -> Action:
    verdict = step_size(step, update_kl, undo_limit(config), "warning")
    memory.retries += 1
    if memory.retries > config.max_retries:
        done = f"stopped, since {config.max_retries} tries at ever smaller rates did no better"
        return act(verdict, "stop", done, restore_to=step - 1)
    changes = {"lr": resized(knobs.lr, update_kl, config)}
    return act(verdict, "undo", "undid it", knobs, changes, restore_to=step - 1)


def trim(
    step: int, update_kl: float, knobs: Knobs, config: GuardConfig, memory: Memory
) -> list[Action]:
    """After a step that stands: report a retry, then cut the rate or let it climb."""
    actions = []
    evidence = {"update_kl": update_kl}
    if memory.retries:
        seen = f"the retry on the same rollouts worked, with an update KL of {update_kl:.3g}"
        actions.append(note(Verdict("step_guard", step, "note", seen, evidence)))
    memory.retries = 0
    memory.rates = [*memory.rates[-_RATES_KEPT:], knobs.lr]
    memory.last_update_kl = update_kl

    ceiling = _ceiling(config, memory)
    if update_kl > undo_limit(config):
        verdict = step_size(step, update_kl, undo_limit(config), "warning")
        changes = {"lr": resized(knobs.lr, update_kl, config)}
        actions.append(act(verdict, "adjust", "skipped any remaining mini-batches", knobs, changes))
    elif update_kl > (limit := config.target_kl * config.cut_above):
        verdict = step_size(step, update_kl, limit, "note")
        actions.append(act(verdict, "adjust", "", knobs, {"lr": knobs.lr / config.cut_by}))
    # A step of exactly zero taught nothing, and so says nothing about the rate.
    elif 0 < update_kl < config.target_kl * config.climb_below and knobs.lr < ceiling:
        seen = f"the step moved the policy by a KL of only {update_kl:.2g}"
        verdict = Verdict("step_room", step, "note", seen, evidence)
        changes = {"lr": min(knobs.lr * config.climb_by, ceiling)}
        actions.append(act(verdict, "adjust", "", knobs, changes))
    return actions


def _ceiling(config: GuardConfig, memory: Memory) -> float:
    assert memory.configured is not None
    return memory.lr_ceiling or memory.configured.lr * config.max_lr_factor
