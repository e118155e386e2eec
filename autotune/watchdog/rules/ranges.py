"""Early signs: a signal that leaves the range in which it has been."""

from functools import partial
from typing import NamedTuple

from autotune.watchdog.history import Track
from autotune.watchdog.noise import mean, median, noise, quantile, turning_point
from autotune.watchdog.rules.base import Cause, Check, Remedy, Rule, slower
from autotune.watchdog.rules.drift import NEGATIVE_KL
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

_BASELINE = 64
_HELD = 0.6
"""A standing warning needs only this share of its margin, so that it does not flicker."""
_NAMES = {"response_tokens": "response length", "grad_norm": "the gradient norm", "kl": "KL"}


class Shift(NamedTuple):
    name: str
    before: float
    after: float
    past: list[float]


def entropy(run: RunView) -> Verdict | None:
    factor = run.config.detectors.entropy_factor
    shift = _shift(run, "entropy", 3)
    if shift is None:
        return None
    rise = min(max(0.25, (factor - 1) * shift.before), max(3.0, shift.before / 2))
    if _beyond(run, "entropy_rising", shift, rise):
        return _warn(run, "entropy_rising", shift)
    # Entropy falls in every run that learns. That is a sign only with nothing to show for it, or
    # where next to none is left at a stroke.
    if shift.before > 0.1 and _beyond(
        run, "entropy_falling", shift, (1 / factor - 1) * shift.before
    ):
        sudden = shift.after < mean(shift.past[-4:]) / factor**2
        return _warn(run, "entropy_falling", shift, unless_rewarded=not sudden)
    return None


def length(run: RunView) -> Verdict | None:
    factor = run.config.detectors.length_factor
    shift = _shift(run, "response_tokens", 3)
    if shift and _beyond(run, "length_rising", shift, max(2, (factor - 1) * shift.before)):
        return _warn(run, "length_rising", shift, unless_rewarded=True)
    if shift and _beyond(run, "length_falling", shift, min(-2, (1 / factor - 1) * shift.before)):
        return _warn(run, "length_falling", shift, unless_rewarded=True)
    shift = _shift(run, "truncated", 2)
    if shift and _beyond(run, "length_rising", shift, 0.5):
        shares = f"{shift.before:.0%} to {shift.after:.0%}"
        seen = f"responses cut off at the length limit rose from {shares}"
        return _warn(run, "length_rising", shift, unless_rewarded=True, seen=seen)
    return None


def kl_jump(run: RunView) -> Verdict | None:
    shift, factor = _shift(run, "kl", 3), run.config.detectors.kl_factor
    if not (shift and _beyond(run, "kl_jump", shift, max(0.25, (factor - 1) * shift.before))):
        return None
    return _warn(run, "kl_jump", shift, unless_rewarded=shift.after < 2)


def kl_negative(run: RunView) -> Verdict | None:
    """A true KL is never negative. A sampled one stays so when the samples are not the policy's."""
    values = run.history["kl"].values
    if len(values) < 5 or max(values[-5:]) >= 0:
        return None
    now, config = mean(values[-5:]), run.config.detectors
    margin = max(config.negative_kl, config.sigmas * noise(values[-32:]) / 5**0.5)
    if -now < (_HELD * config.negative_kl if "kl_negative" in run.standing else margin):
        return None
    track = run.history["kl"]
    negative = next((n for n, value in enumerate(reversed(values)) if value >= 0), len(values))
    seen = f"KL has turned negative, at {now:.3g} over the last 5 records"
    return run.verdict("kl_negative", "warning", seen, track.steps[-negative], after=now)


def gradient_explosion(run: RunView) -> Verdict | None:
    """Single spikes are everyday, and so are zeros, from batches whose rewards were all alike."""
    values = run.history["grad_norm"].values
    past = [value for value in values[-_BASELINE - 5 : -5] if value > 0]
    if len(past) < 3:
        return None
    before, after = quantile(past, 0.6), quantile(values[-5:], 0.25)
    held = _HELD if "gradient_explosion" in run.standing else 1
    if after < held * run.config.detectors.gradient_factor * before:
        return None
    return _warn(run, "gradient_explosion", Shift("grad_norm", before, after, past))


def engine_gap(run: RunView) -> Verdict | None:
    track = run.history["engine_kl"]
    if len(track) < 3:
        return None
    now, limit = abs(median(track.last(3))), run.config.detectors.engine_kl
    if now <= limit * (_HELD if "engine_gap" in run.standing else 1):
        return None
    seen = f"the rollout engine and the trainer disagree by {now:.3g} nats a token, above {limit:g}"
    return run.verdict("engine_gap", "warning", seen, track.steps[-2], after=now)


def _shift(run: RunView, name: str, size: int) -> Shift | None:
    """The recent level against the earlier one. Of the newest values, the least moved counts."""
    values = run.history[name].values
    if len(values) < size + 2:
        return None
    past, recent = values[-_BASELINE - size : -size], values[-size:]
    before = median(past)
    return Shift(name, before, min(max(before, min(recent)), max(recent)), past)


def _beyond(run: RunView, rule: str, shift: Shift, margin: float) -> bool:
    """Whether the shift passes `margin`, in the direction of its sign, and the signal's noise."""
    moved = shift.after - shift.before
    if rule in run.standing:
        return moved / margin >= _HELD
    # Each of the newest values is that far out, so half as many sigmas are as sure.
    calm = shift.past[: max(2, len(shift.past) - 2)]
    if moved / margin < 1 or abs(moved) <= run.config.detectors.sigmas / 2 * noise(calm):
        return False
    return (shift.after - quantile(calm, 0.9 if margin > 0 else 0.1)) / margin > 0


def _warn(
    run: RunView, rule: str, shift: Shift, *, unless_rewarded: bool = False, seen: str = ""
) -> Verdict | None:
    if rule in run.standing:
        return run.standing[rule]
    onset, last_calm = _turn(run.history[shift.name])
    if unless_rewarded and run.reward_rose(last_calm):
        return None
    verb = "rose" if shift.after > shift.before else "fell"
    seen = seen or (
        f"{_NAMES.get(shift.name, shift.name)} {verb} from {shift.before:.4g} to {shift.after:.4g}"
    )
    return run.verdict(rule, "warning", seen, onset, before=shift.before, after=shift.after)


def _turn(track: Track) -> tuple[int, int]:
    steps = track.steps[-_BASELINE:]
    turn = turning_point(track.last(_BASELINE))
    return steps[turn], steps[turn - 1]


_sign = partial(Rule, foretells_collapse=True)
# These are signs of steps that are too large, which matter where no step guard is at work.
_slow_down = partial(Remedy, slower, when="unguarded")
_READ = "Read a few responses."
_ENTROPY, _LENGTH = Check(entropy, ("entropy",)), Check(length, ("response_tokens", "truncated"))
EARLY_SIGNS = (
    _sign(
        "entropy_rising",
        _ENTROPY,
        remedy=_slow_down("entropy", -1),
        cause=Cause("The policy is turning random", ("lr", "entropy_off"), _READ),
    ),
    _sign(
        "entropy_falling",
        _ENTROPY,
        cause=Cause("The policy has nearly stopped exploring", ("kl", "entropy_on"), _READ),
    ),
    _sign(
        "length_rising",
        _LENGTH,
        cause=Cause("Responses grow for no more reward", check="Read a few for repetition."),
    ),
    _sign(
        "length_falling",
        _LENGTH,
        cause=Cause("Responses shrink for no more reward", check="Read a few: they may give up."),
    ),
    _sign(
        "kl_jump",
        Check(kl_jump, ("kl",)),
        cause=Cause("The policy leapt away from the reference model", ("lr", "kl")),
    ),
    _sign("kl_negative", Check(kl_negative, ("kl",)), remedy=_slow_down("kl"), cause=NEGATIVE_KL),
    _sign(
        "gradient_explosion",
        Check(gradient_explosion, ("grad_norm",)),
        remedy=_slow_down("grad_norm", -1),
        cause=Cause("The gradients have exploded, which often comes before a collapse", ("lr",)),
    ),
    _sign(
        "engine_gap",
        Check(engine_gap, ("engine_kl",)),
        advice="check that the engine and the trainer use the same weights and precision",
        cause=Cause(
            "The trainer learns from samples that are not its own policy's",
            ("correction",),
            "Check that the engine gets the newest weights, and uses the trainer's precision, "
            "temperature and chat template.",
        ),
    ),
)
