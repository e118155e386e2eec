"""How a run stands at the end of its log, from the troubles that have not passed."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple

from autotune.watchdog.change import RECENT, lasting_change
from autotune.watchdog.history import KEPT, History, Track
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.collapse import FORETOLD, share_of
from autotune.watchdog.rules.validation import SET_SHARE, validation_sets, value_error
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

Health = Literal["healthy", "degraded", "stalled", "collapsed"]
FEW_RECORDS = 8

_RUINED, _WORSE, _SLIPPED = 0.55, 0.2, 0.1
"""The shares of the reward whose loss by the end is a collapse, a degraded run and a warning."""
_WIPED = 0.7
"""A validation score that has lost this much is a collapse, whatever the training reward does."""
_ONE_LOOK = 0.9
"""The end of a log is tested once, and not at every step, so this share of the sigmas will do."""
_FALLS = ("collapse", "reward_falling")


class Stretch(NamedTuple):
    first: int
    last: int
    reward: float


class Trend(NamedTuple):
    start: float
    end: float
    sigmas: float
    """The change from start to end, in standard errors."""


def assess(run: RunView, findings: list[Verdict]) -> tuple[Health, list[Verdict], list[Verdict]]:
    """The verdict, its grounds and the other warnings. `findings` holds past troubles too."""
    fall, lost = _reward_fall(run)
    standing = [v for v in run.standing.values() if not (fall and v.rule in _FALLS)]
    alarms = [v for v in standing if v.severity == "alarm" and v.rule != "collapse"]
    warnings = _distinct([v for v in standing if v.severity == "warning"])
    warnings += _validation_slips(run) + _reward_missing(run.history)
    if fall and lost < _WORSE:
        warnings, fall = [*warnings, replace(fall, severity="warning", onset_step=None)], None
    if skipped := _updates_are_skipped(run):
        alarms = [alarm for alarm in alarms if alarm.rule != "non_finite"]
    ruin = [v for v in alarms if RULES[v.rule].ruins] + ([fall] if fall and lost >= _RUINED else [])
    broken = [v for v in findings if (v.rule, v.severity) == ("non_finite", "alarm")]
    stall = skipped or _short_stall(run.history) or run.standing.get("stalled")
    habit = [v for v in warnings if RULES[v.rule].behaviour][:1]
    worse = [v for v in warnings if RULES[v.rule].after_update][:1]
    verdict: Health = "degraded"
    if ruin:
        verdict, grounds = "collapsed", [min(ruin, key=lambda alarm: alarm.onset_step or 0)]
    elif stall and not alarms:
        verdict, grounds = "stalled", [stall]
    elif fall or alarms:
        # Reward is measured at every step, so it dates the trouble better than validation.
        grounds = [fall, *(alarms or worse)[-1:]] if fall else alarms
        led = habit and (habit[0].onset_step or 0) < (grounds[0].onset_step or 0)
        grounds = habit + grounds if led else grounds + habit
        verdict = "collapsed" if _validation_is_wiped_out(run) else "degraded"
    elif not (grounds := broken[-1:] or (habit + worse if habit and worse else [])):
        verdict = "healthy"
    return verdict, grounds, [v for v in warnings if not grounds or v.rule != grounds[0].rule]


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


def best_stretch(track: Track, findings: list[Verdict], until: int) -> Stretch | None:
    """From the best level of reward up to step `until`, or to the first fall that followed it."""
    values = track.between(0, until)
    if len(values) < FEW_RECORDS:
        return None
    size = len(values) // 4
    best = max(range(len(values) - size + 1), key=lambda at: (sum(values[at : at + size]), at))
    falls = (v.onset_step or 0 for v in findings if v.rule in _FALLS and v.step <= until)
    last = min([until, *(onset - 2 for onset in falls if onset > track.steps[best + size - 1] + 1)])
    return Stretch(track.steps[best], last, mean(track.between(track.steps[best], last)))


def _distinct(warnings: list[Verdict]) -> list[Verdict]:
    """Changes of behaviour first, and of several changes to one signal only the earliest."""
    found: dict[str, Verdict] = {}
    for v in sorted(warnings, key=lambda v: (not RULES[v.rule].behaviour, v.onset_step or 0)):
        check = RULES[v.rule].detector
        found.setdefault(check.needs[0] if check and "after" in v.evidence else v.rule, v)
    return list(found.values())


def _reward_fall(run: RunView) -> tuple[Verdict | None, float]:
    """The fall that holds at the end, and the share that it cost. A fresh dip is none."""
    track, alarm = run.history["reward"], run.standing.get("collapse")
    ease = FORETOLD if run.standing.keys() - _FALLS else 1
    sigmas = ease * _ONE_LOOK * run.config.detectors.sigmas
    fewest = 2 if alarm else FEW_RECORDS
    fall = lasting_change(track, share_of(track, _SLIPPED), sigmas, fewest=fewest, whole=True)
    kept = run.changes.get("collapse" if alarm else "reward_falling")
    kept = kept if kept and (alarm or len(track.between(kept.onset)) >= FEW_RECORDS) else None
    # The level that a long run has left may have faded from its history.
    if (fall := (kept or fall) if len(track) > KEPT else (fall or kept)) is None:
        return None, 0
    # The level up to the onset is freer of luck than the best stretch, which showed the fall.
    before, since = track.between(fall.since, fall.onset - 1), track.between(fall.onset)
    # The later half suits a step down, and the last third a fall that is still under way.
    tails = (len(since) // 2, max(len(since) // 3, min(FEW_RECORDS, len(since) // 2)))
    now = min(mean(since[-tail:] or [fall.after]) for tail in tails)
    fall = fall._replace(before=mean(before or [fall.before]), after=now)
    # A deep fall is beyond doubt, so less of it is put down to noise than of a shallow one.
    stakes = (share_of(track, 1)(fall.before, noise(track.values) / part) for part in (1, 2))
    shallow, deep = ((fall.before - now) / stake if stake > 0 else 0 for stake in stakes)
    lost = deep if alarm or deep >= _RUINED else shallow
    if lost < _SLIPPED and not alarm:
        return None, 0
    unseen = Verdict("reward_falling", track.steps[-1], "warning", "")
    told = alarm or run.standing.get("reward_falling", unseen)
    onset = fall.onset if fall.onset <= told.step else told.onset_step
    seen = f"{fall.words('reward')}, starting at step {onset}"
    evidence = {"before": fall.before, "after": fall.after}
    return replace(told, seen=seen, onset_step=onset, evidence=evidence), lost


def _validation_slips(run: RunView) -> list[Verdict]:
    """What ends clearly below its best. No rule says so, as it would too often along the way."""
    if not run.standing.keys().isdisjoint(("score_falling", "validation_falling")):
        return []
    slips, sigmas = [], _ONE_LOOK * run.config.detectors.sigmas
    for name, track in validation_sets(run.history).items():
        need = share_of(track, SET_SHARE)
        if low := lasting_change(track, need, sigmas, fewest=1, error=value_error(track)):
            seen = f"validation ended low: {low.words(name)}"
            slips.append(Verdict("score_falling", track.steps[-1], "warning", seen))
    return slips[:3]


def _validation_is_wiped_out(run: RunView) -> bool:
    fall = run.changes.get("score_falling") or run.changes.get("score_falling once")
    return fall is not None and 0 <= fall.after <= (1 - _WIPED) * fall.before


def _reward_missing(history: History) -> list[Verdict]:
    """Some writers turn a NaN into an empty cell or a null, which looks like no measurement."""
    steps, trained = history["reward"].steps[-RECENT:], history["policy_loss"].steps
    if len(steps) < 2 or not trained or "reward" in history.not_finite:
        return []
    late = trained[-1] - steps[-1] > 3 * max(b - a for a, b in pairwise(steps))
    seen = f"no reward was logged after step {steps[-1]}, though training went on"
    return [Verdict("not_a_number", trained[-1], "warning", seen)] * late


def _updates_are_skipped(run: RunView) -> Verdict | None:
    """Trainers skip an update whose gradient is NaN, so the weights stay as they were."""
    broken, verdict = run.history.not_finite, run.standing.get("non_finite")
    if verdict is None or ("grad_norm" not in broken and verdict.severity == "alarm"):
        return None
    if broken.keys() & {"policy_loss", "value_loss"} or run.standing.keys() & _FALLS:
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
