"""How a run stands at the end of its log, from the troubles that have not passed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from autotune.outside.doctor.diagnosis import Health
from autotune.watchdog.change import Change, lasting_change
from autotune.watchdog.history import KEPT, History, Track
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.collapse import share_of
from autotune.watchdog.rules.validation import SET_SHARE, validation_sets, value_error
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

FEW_RECORDS = 8

_RUINED, _WORSE, _SLIPPED = 0.55, 0.2, 0.1
"""The shares of a score whose loss by the end is a collapse, a degraded run and a warning."""
_ONE_LOOK = 0.8
"""The end of a log is tested once, and not at every step, so this share of the sigmas will do."""


class Trend(NamedTuple):
    start: float
    end: float
    sigmas: float
    """The change from start to end, in standard errors."""


def assess(run: RunView, raised: Mapping[str, Verdict]) -> tuple[Health, Verdict | None]:
    """The verdict and the trouble behind it. `raised` holds each trouble as it was first told."""
    standing, history = run.standing, run.history
    alarms = [v for v in standing.values() if v.severity == "alarm" and v.rule != "collapse"]
    if skipped := _updates_are_skipped(run):
        alarms = [alarm for alarm in alarms if alarm.rule != "non_finite"]
    fall, lost = _reward_fall(run)
    ruin = [alarm for alarm in alarms if RULES[alarm.rule].ruins]
    if ruin := ruin + [fall] * (lost >= _RUINED and fall.rule == "collapse") if fall else ruin:
        return "collapsed", min(ruin, key=lambda alarm: alarm.onset_step or 0)
    if alarms:
        wiped = run.changes.get("score_falling") or run.changes.get("score_falling once")
        # Reward is measured at every step, so it dates the trouble better than validation.
        return "collapsed" if _lost(
            history["score"], wiped
        ) >= _RUINED else "degraded", fall or alarms[0]
    stall, from_start = standing.get("stalled"), _short_stall(history)
    if stall := skipped or from_start or stall:
        return "stalled", stall
    broken = raised.get("non_finite")
    if trouble := fall or (broken if broken and broken.severity == "alarm" else None):
        return "degraded", trouble
    habit = next((v for v in standing.values() if RULES[v.rule].behaviour), None)
    worse = {"validation_falling"} & standing.keys() or _validation_slips(run)
    return ("degraded", habit) if habit and worse else ("healthy", None)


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
    slip = _at_end(run, run.history["reward"], _SLIPPED, fewest=FEW_RECORDS)
    found = _validation_slips(run)
    if slip and run.standing.keys().isdisjoint(("reward_falling", "collapse")):
        seen = slip.words("reward").replace(" fell ", " slipped ")
        found.insert(0, Verdict("reward_falling", run.history.latest.step, "warning", seen))
    return found[:3]


def _validation_slips(run: RunView) -> list[Verdict]:
    if not run.standing.keys().isdisjoint(("score_falling", "validation_falling")):
        return []
    return [
        Verdict(
            "score_falling", track.steps[-1], "warning", f"validation ended low: {low.words(name)}"
        )
        for name, track in validation_sets(run.history).items()
        if (low := _at_end(run, track, SET_SHARE, fewest=1, error=value_error(track)))
    ]


def _at_end(run: RunView, track: Track, share: float, **how: float) -> Change | None:
    sigmas = _ONE_LOOK * run.config.detectors.sigmas
    return lasting_change(track, share_of(track, share), sigmas, **how)  # type: ignore[arg-type]


def _reward_fall(run: RunView) -> tuple[Verdict | None, float]:
    """The fall that holds at the end, and the share that it cost. A fresh dip is none."""
    track, told = run.history["reward"], run.standing.get("collapse")
    fall = _at_end(run, track, _WORSE, fewest=2 if told else FEW_RECORDS)
    kept = run.changes.get("collapse" if told else "reward_falling")
    if kept and (told or len(track.between(kept.onset)) >= FEW_RECORDS):
        # The level that a long run has left may be gone from its history.
        fall = max(fall or kept, kept, key=lambda change: _lost(track, change))
    if fall is None or _lost(track, fall) < _WORSE:
        return None, 0
    told = told or run.standing.get("reward_falling")
    told = told or Verdict("reward_falling", track.steps[-1], "warning", "")
    seen = f"{fall.words('reward')}, starting at step {fall.onset}"
    evidence = {"before": fall.before, "after": fall.after}
    return replace(told, seen=seen, onset_step=fall.onset, evidence=evidence), _lost(track, fall)


def _lost(track: Track, fall: Change | None) -> float:
    stake = share_of(track, 1)(fall.before, fall.noise / 2) if fall else 0
    return (fall.before - fall.after) / stake if fall and stake > 0 else 0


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
