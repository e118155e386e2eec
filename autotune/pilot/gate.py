"""The reward gate: it keeps a reward that has broken away from the weights.

The step guard bounds how far the policy moves, and with it how far one step can move the mean
reward. A larger jump is the reward's doing. Rolling back cannot cure that; waiting can.
"""

import math
from itertools import pairwise
from statistics import fmean

from autotune.pilot.actions import Action, act, note
from autotune.pilot.memory import Memory, Suspicion
from autotune.watchdog.config import GateConfig
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs
from trainer.signals import Signals

OUTLIERS = "reward_outliers"
_LEVEL_STEPS = 3
_MIN_STEPS = 5
_NOISE_STEPS = 24


def screen(batch: Signals, knobs: Knobs, config: GateConfig, memory: Memory) -> list[Action]:
    """Begin, go on with or end a suspicion, from a batch that has not been learned from yet."""
    verdict = (
        _invalid(batch, config) or _outliers(batch, config, memory) or _jump(batch, config, memory)
    )
    held = memory.suspicion
    if held and verdict and verdict.rule == held.rule:
        if batch.step - held.step < config.max_steps:
            return []
        return [_give_up(verdict, batch, knobs, config, memory)]
    actions = []
    if held:
        actions.append(_release(batch, knobs, memory))
        knobs = actions[0].apply(knobs)
    if verdict:
        actions.append(_suspect(verdict, knobs, memory))
    else:
        _trust(batch, memory)
    return actions


def _invalid(batch: Signals, config: GateConfig) -> Verdict | None:
    share = batch.invalid_rewards or 0.0
    if share <= config.max_invalid and share < 1:
        return None
    seen = f"{share:.0%} of the rewards failed or were not finite"
    return Verdict("invalid_reward", batch.step, "warning", seen, {"invalid_rewards": share})


def _outliers(batch: Signals, config: GateConfig, memory: Memory) -> Verdict | None:
    if memory.reward_range is None or batch.reward_min is None or batch.reward_max is None:
        return None
    low, high = memory.reward_range
    margin = config.outlier_ranges * (high - low)
    if not margin or low - margin <= batch.reward_min <= batch.reward_max <= high + margin:
        return None
    extreme = max(batch.reward_min, batch.reward_max, key=lambda value: abs(value - low))
    seen = f"a reward of {extreme:.3g} came, where all had been between {low:.3g} and {high:.3g}"
    evidence = {"reward": extreme, "low": low, "high": high}
    return Verdict(OUTLIERS, batch.step, "warning", seen, evidence)


def _jump(batch: Signals, config: GateConfig, memory: Memory) -> Verdict | None:
    rewards = memory.trusted_rewards
    if batch.reward is None or memory.reward_range is None or len(rewards) < _MIN_STEPS:
        return None
    span = memory.reward_range[1] - memory.reward_range[0]
    noise = math.sqrt(fmean((b - a) * (b - a) for a, b in pairwise(rewards)) / 2)
    # Pinsker's inequality: the most that the last step can have moved a bounded mean.
    earned = math.sqrt(memory.last_update_kl * (batch.response_tokens or 1) / 2)
    limit = max(config.sigmas * noise, span * max(config.min_jump, earned))
    if memory.suspicion and memory.suspicion.rule == "reward_jump":
        limit /= 2  # Or the luckiest batch of a bad stretch would get through.
    level = fmean(rewards[-_LEVEL_STEPS:])
    if not span or abs(batch.reward - level) <= limit:
        return None
    seen = (
        f"mean reward jumped from {level:.3g} to {batch.reward:.3g} in one step, "
        "more than the policy's change explains"
    )
    evidence = {"before": level, "reward": batch.reward, "limit": limit}
    return Verdict("reward_jump", batch.step, "warning", seen, evidence)


def _suspect(verdict: Verdict, knobs: Knobs, memory: Memory) -> Action:
    memory.suspicion = Suspicion(rule=verdict.rule, step=verdict.step, clip=knobs.reward_clip)
    if verdict.rule != OUTLIERS:
        return act(verdict, "adjust", "paused learning until the reward recovers")
    if knobs.reward_clip is not None:
        return note(verdict, "the configured clip bounds it, but inspect the reward")
    assert memory.reward_range is not None
    low, high = memory.reward_range
    # A little room, so that a real but rare prize still ranks above every ordinary reward.
    room = (high - low) / 10
    return act(verdict, "adjust", "", knobs, {"reward_clip": (low - room, high + room)})


def _release(batch: Signals, knobs: Knobs, memory: Memory) -> Action:
    held = memory.suspicion
    assert held is not None
    seen = f"the trouble with the reward that began at step {held.step} has passed"
    verdict = Verdict(held.rule, batch.step, "note", seen, {"steps": batch.step - held.step})
    return _resume(verdict, "went on as before", knobs, memory)


def _give_up(
    verdict: Verdict, batch: Signals, knobs: Knobs, config: GateConfig, memory: Memory
) -> Action:
    lasted = f"that has lasted {config.max_steps} steps"
    if verdict.rule == "invalid_reward":
        return act(verdict, "stop", f"{lasted}, so stopped")
    memory.trusted_rewards = []
    _trust(batch, memory)
    return _resume(verdict, f"{lasted}, so accepted it as the new normal", knobs, memory)


def _resume(verdict: Verdict, done: str, knobs: Knobs, memory: Memory) -> Action:
    held, memory.suspicion = memory.suspicion, None
    if held is None or held.clip == knobs.reward_clip:
        return note(verdict, done)
    return act(verdict, "adjust", done, knobs, {"reward_clip": held.clip})


def _trust(batch: Signals, memory: Memory) -> None:
    if batch.reward is None or batch.reward_min is None or batch.reward_max is None:
        return
    low, high = memory.reward_range or (batch.reward_min, batch.reward_max)
    memory.reward_range = (min(low, batch.reward_min), max(high, batch.reward_max))
    memory.trusted_rewards = [*memory.trusted_rewards[-_NOISE_STEPS:], batch.reward]
