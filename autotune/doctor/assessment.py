"""How a run stands at the end of its log, from the troubles that have not passed."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from autotune.doctor.diagnosis import Health
from autotune.watchdog.history import KEPT, History
from autotune.watchdog.noise import mean, noise, sampling_error
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.collapse import stake
from autotune.watchdog.rules.validation_sets import LEAST_SHARE, set_changes
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

FEW_RECORDS = 8

_RUINED_SHARE = 0.7
"""A validation score that has lost this much is a collapse, whatever the training reward does."""
_SLIPPED_SHARE = 0.1


class Trend(NamedTuple):
    start: float
    end: float
    sigmas: float
    """The change from start to end, in standard errors."""


def assess(run: RunView, raised: Mapping[str, Verdict]) -> tuple[Health, Verdict | None]:
    """The verdict and the trouble behind it. `raised` holds each trouble as it was first told."""
    standing = {rule: raised.get(rule, verdict) for rule, verdict in run.standing.items()}
    alarms = [standing[rule] for rule, now in run.standing.items() if now.severity == "alarm"]
    fall = standing.get("reward_falling")
    if skipped := _updates_are_skipped(run):
        alarms = [alarm for alarm in alarms if alarm.rule != "non_finite"]
    if ruin := [alarm for alarm in alarms if RULES[alarm.rule].ruins]:
        return "collapsed", min(ruin, key=lambda alarm: alarm.onset_step or 0)
    if alarms:
        lost = max(run.standing[alarm.rule].evidence.get("share", 0) for alarm in alarms)
        if lost >= _RUINED_SHARE:
            return "collapsed", alarms[0]
        # Reward is measured at every step, so it dates the trouble better than validation.
        return "degraded", _under_way(run, fall) or alarms[0]
    stall, from_start = standing.get("stalled"), _short_stall(run.history)
    if stall and from_start:
        stall = replace(stall, onset_step=from_start.onset_step)
    if stall := skipped or stall or from_start:
        return "stalled", stall
    if fall := _under_way(run, fall):
        return "degraded", fall
    broken = raised.get("non_finite")
    return ("degraded", broken) if broken and broken.severity == "alarm" else ("healthy", None)


def trend(values: list[float]) -> Trend:
    """The start against the end, by the shortest stretches that tell them apart."""
    spread, count = noise(values[-128:]), len(values)
    size = max(1, min(count // 10, 16))
    trends = []
    for first, last in ((min(size, 8), size), (max(1, count // 4),) * 2):
        start, end = mean(values[:first]), mean(values[-last:])
        error = spread * math.sqrt(1 / first + 1 / last)
        trends.append(Trend(start, end, (end - start) / error if error else 0.0))
    return next((found for found in trends if abs(found.sigmas) > 2), trends[0])


def slips(run: RunView) -> list[Verdict]:
    """What ends clearly below its best. No rule says so, as it would too often along the way."""
    history, standing, step = run.history, run.standing.keys(), run.history.latest.step
    found = []
    if standing.isdisjoint(("reward_falling", "collapse")) and (fall := _reward_slip(history)):
        seen = f"reward slipped from {fall.start:.3g} to {fall.end:.3g}"
        found.append(Verdict("reward_falling", step, "warning", seen))
    if standing.isdisjoint(("score_falling", "validation_falling")):
        for change in set_changes(history):
            if change.sigmas > (2 if change.twice else 3.5) and change.share >= LEAST_SHARE:
                numbers = f"{change.now:.3g}, from {change.best:.3g}"
                seen = f"validation ended low: {change.name} at {numbers}"
                found.append(Verdict("score_falling", step, "warning", seen))
        # Scores that swing widely pass for noise, even where every recent one is below the start.
        scores = history["score"].values
        if len(scores) > 3 and not found and _below_start(scores):
            seen = f"validation ended at {scores[-1]:.3g}, below its start of {scores[0]:.3g}"
            found.append(Verdict("score_falling", step, "warning", seen))
    return found[:3]


def _below_start(scores: list[float]) -> bool:
    least = LEAST_SHARE * stake(scores[0], scores[0], noise(scores), scores)
    return scores[0] - max(scores[-3:]) > max(least, 2 * sampling_error(scores, scores[0]))


def _reward_slip(history: History) -> Trend | None:
    values = history["reward"].values
    if len(values) < FEW_RECORDS:
        return None
    size, spread = max(4, len(values) // 5), noise(values[-128:])
    best = max(mean(values[at : at + size]) for at in range(0, len(values) - size, size // 4))
    end = mean(values[-size:])
    sigmas = (end - best) / (spread * math.sqrt(2 / size)) if spread else 0.0
    deep = best - end >= _SLIPPED_SHARE * stake(best, values[0], spread, values)
    return Trend(best, end, sigmas) if deep and sigmas < -3.3 else None


def _updates_are_skipped(run: RunView) -> Verdict | None:
    """Trainers skip an update whose gradient is NaN, so the weights stay as they were."""
    broken, verdict = run.history.not_finite, run.standing.get("non_finite")
    if verdict is None or ("grad_norm" not in broken and verdict.severity == "alarm"):
        return None
    if "policy_loss" in broken or "value_loss" in broken:
        return None
    if not {"collapse", "reward_falling"}.isdisjoint(run.standing):
        return None
    skips = ", so every update is skipped" * ("grad_norm" in broken)
    return replace(verdict, seen=verdict.seen + skips)


def _short_stall(history: History) -> Verdict | None:
    """What the `stalled` rule would say of a longer log, or of a reward that drifts by luck."""
    rewards, norms = history["reward"], history["grad_norm"]
    if 3 <= len(rewards) < KEPT and len(set(rewards.values)) == 1:
        seen = f"reward has been {rewards.first:.3g} from the start"
    elif rewards and len(norms) >= 5 and not any(norms.values) and trend(rewards.values).sigmas < 3:
        seen = "the gradient has been 0 from the start"
    else:
        return None
    evidence = {"reward": rewards.values[-1]}
    return Verdict("stalled", rewards.steps[-1], "warning", seen, evidence, rewards.steps[0])


def _under_way(run: RunView, fall: Verdict | None) -> Verdict | None:
    """A dip in the last few records is not yet a worse model, nor is one that is passing."""
    if fall is None:
        return None
    track = run.history["reward"]
    since = len(track) - bisect_left(track.steps, fall.onset_step or fall.step)
    tail = max(5, min(len(track) // 10, 30))
    if since >= FEW_RECORDS and mean(track.last(since // 2)) <= mean(track.last(since)):
        tail = min(tail, since // 2)
    now = mean(track.last(tail))
    least = run.config.detectors.falling_share * fall.evidence["stake"]
    if since < tail or fall.evidence["before"] - now < least:
        return None
    seen = f"reward fell from {fall.evidence['before']:.3g} to {now:.3g}"
    return replace(fall, seen=f"{seen}, starting at step {fall.onset_step}")
