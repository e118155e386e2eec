"""Which lasting change of which signal is which warning."""

from functools import cache, partial
from itertools import compress, pairwise
from typing import Any, NamedTuple

from autotune.watchdog.change import FEW, LEFT, RECENT, Change, lasting_change
from autotune.watchdog.history import Track
from autotune.watchdog.noise import median
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.rules.collapse import MATERIAL, gained
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

_RECORDS = 3
"""Records for which a signal must have moved. One or two spikes are everyday."""
_FAR = 3
"""The factor by which sound runs seldom move a signal, unless their reward rises with it."""
_GONE = 10
"""The factor that leaves next to nothing, or dwarfs what there was."""
_NATS = 0.25
"""The least rise of entropy or KL that matters, in nats a token. Near zero, factors mean little."""
_TOKENS = 12
"""A short response, by which a threshold for a token becomes one for a sum over the response."""
_KL_ERROR = 0.02
"""The most that rounding and sampling move a KL that should be zero, in nats a token."""
_CUT_OFF = 0.5
"""The rise in the share of responses cut off, after which most lose their answers."""
_COUNT = 0.5
"""The least change in a mean count of tokens, turns or tool calls that touches most episodes."""
_WIDESPREAD = 0.25
"""The rise in a share of calls, turns or episodes that most groups of responses then show."""
_LEAK = 0.05
"""The share by which the host's memory grows, twice running, if it leaks. A cache fills once."""
_STEADY = 0.7
"""The share of records at which a leak adds to it. Other use comes and goes."""
NAMES = {
    "response_tokens": "response length",
    "truncated": "the share of responses cut off",
    "turns": "the number of turns",
    "tool_calls": "the number of tool calls",
    "tool_errors": "the share of tool calls that fail",
    "void_turns": "the share of turns with neither a call nor an answer",
    "repeated_turns": "the share of turns that repeat the one before",
    "turn_limit": "the share of episodes that reach the turn limit",
    "grad_norm": "the gradient norm",
    "entropy": "entropy",
    "summed_entropy": "entropy",
    "kl": "KL",
    "summed_kl": "KL",
    "engine_kl": "the KL between engine and trainer",
}


class Sign(NamedTuple):
    signal: str
    factor: float
    """By which the level must move: above 1 for a rise, and below for a fall."""
    least: float = 0
    excused_by: float | None = None
    """A gain in reward of this share, and beyond its noise, makes it part of learning."""
    records: int = RECENT
    """How far back the old level may lie; 0 for the whole run."""

    def need(self, level: float, _: float = 0) -> float:
        return max(self.least, abs((self.factor - 1) * level))

    def change(self, run: RunView, *, stays: bool = True) -> Change | None:
        """Unless it `stays`, a change passes once it is no longer recent."""
        whole, key = run.history[self.signal], _key(self)
        values = whole.last(self.records)
        if len(values) < _RECORDS**2:
            return None
        if key not in run.changes and max(values) - (low := min(values)) < self.need(low):
            return None  # Most records end here.
        track = Track(whole.steps[-self.records :], values)
        if self.signal == "grad_norm":  # It is 0 for a batch whose rewards were all alike.
            track = Track(compress(track.steps, values), filter(None, values))
        rising = self.factor >= 1
        change = run.change(key, track, self.need, stays=stays, rising=rising, fewest=_RECORDS)
        if change is None:
            return None
        # A burst that the window happens to begin with is no level at which the run began.
        edge = change.since == track.steps[0] > whole.steps[0] and self.records
        if edge and stays and run.patient and len(track.between(0, change.until)) < FEW:
            del run.changes[key]
            return None
        share = self.excused_by
        excused = share is not None and gained(run.history["reward"], change, share)
        if (excused or not stays) and change.onset < track.steps[0] and self.records:
            del run.changes[key]
            return None
        return None if excused else change


@cache
def _key(sign: Sign) -> str:
    return str(sign[:])


def _first(rule: str, signs: tuple[Sign, ...], stays: bool, run: RunView) -> Verdict | None:
    for sign in signs:
        if run.history[sign.signal] and (change := sign.change(run, stays=stays)):
            return run.changed(rule, "warning", NAMES[sign.signal], change)
    return None


def _rule(name: str, cause: Cause, *signs: Sign, **more: Any) -> Rule:
    needs = tuple(dict.fromkeys(sign.signal for sign in signs))
    check = Check(partial(_first, name, signs, more.get("behaviour", False)), needs)
    return Rule(name, check, cause=cause, **more)


def _habit(name: str, signal: str, text: str) -> Rule:
    """A lasting loss of length, turns or tool calls. Only a real gain in reward pays for one."""
    signs = [Sign(signal, 1 / _FAR, _COUNT, MATERIAL, records) for records in (RECENT, 0)]
    check = (
        "A model that has only become efficient keeps its held-out score, and its responses still "
        "do the work. One that has found a shortcut guesses, gives up or skips steps. To tell "
        "which, compare a checkpoint from before with the last on held-out prompts, and read a few."
    )
    gone = Sign(signal, 1 / _GONE, records=0)
    return _rule(name, Cause(text, check=check), *signs, gone, behaviour=True)


def _vice(signal: str, cause: Cause, advice: str) -> Rule:
    """A lasting rise in something that an episode is better without."""
    sign = Sign(signal, 1, _WIDESPREAD, records=0)
    return _rule(
        f"{signal}_rising",
        cause._replace(check=f"{advice.capitalize()}."),
        sign,
        advice=advice,
        behaviour=True,
    )


def _limit(name: str, signal: str, limit: float, words: str, **more: Any) -> Rule:
    """A KL that should be about zero, or never below it, has no level of its own to leave."""

    def detect(run: RunView) -> Verdict | None:
        track = run.history[signal]
        beyond = [value / limit for value in track.last(FEW)]
        if limit > 0:
            beyond = list(map(abs, beyond))
        standing = name in run.standing
        if len(beyond) < FEW or min(beyond) <= 0 or median(beyond) < (LEFT if standing else 1):
            return None
        now, onset = track.values[-1], track.steps[-max(1, sum(share >= 1 for share in beyond))]
        return run.verdict(name, "warning", words.format(now), onset, after=now)

    return Rule(name, Check(detect, (signal,)), **more)


def mode_collapse(run: RunView) -> Verdict | None:
    """The training reward cannot vouch for such a policy, which may have found one trick."""
    history = run.history
    name, tokens = ("kl", 1) if history["kl"] else ("summed_kl", _TOKENS)
    far = Sign(name, _FAR, 2 * _NATS * tokens, records=0).change(run)
    entropy = "entropy" if history["entropy"] else "summed_entropy"
    certain = far and Sign(entropy, 1 / _GONE, records=0).change(run)
    if not (far and certain) or gained(history["score"], far):
        return None
    return run.changed("mode_collapse", "alarm", f"{certain.words('entropy')} while KL", far)


def host_memory_growing(run: RunView) -> Verdict | None:
    track = run.history["host_memory_gb"]
    steps, values = track.steps[-RECENT:], track.last(RECENT)
    if sum(before < after for before, after in pairwise(values)) <= _STEADY * len(values):
        return None
    halves = (slice(len(values) // 2), slice(len(values) // 2, None))
    need, sigmas = Sign("", 1 + _LEAK).need, run.config.detectors.sigmas
    if not all(
        lasting_change(Track(steps[h], values[h]), need, sigmas, rising=True) for h in halves
    ):
        return None
    low, since = min(zip(track.values, track.steps, strict=True))
    pace = (values[-1] - low) / max(steps[-1] - since, 1)
    always = all(before < after for before, after in pairwise(track.between(since)))
    seen = (
        f"the host's memory grew {'at every step' if always else 'steadily'}, from "
        f"{low:.4g} to {values[-1]:.4g} GB, by {pace:.2g} GB a step"
    )
    return run.verdict("host_memory_growing", "warning", seen, since, gb_per_step=pace)


_READ = "Read a few responses."
NEGATIVE_KL = Cause(
    "A true KL is never negative, so the tokens that are scored are not the policy's own samples, "
    "and the penalty pays it to drift",
    ("estimator",),
    "Check the generation settings: no top_k, top_p, min_length, repetition penalty or forced "
    "tokens, and no tool output or re-tokenized text among the scored tokens.",
)
SIGNS = (
    _rule(
        "entropy_rising",
        Cause("The policy is turning random", ("lr", "entropy_off"), _READ),
        Sign("entropy", _FAR, _NATS),
        Sign("entropy", 1, _GONE * _NATS),
    ),
    _rule(
        "entropy_falling",
        Cause("The policy has nearly stopped exploring", ("kl", "entropy_on"), _READ),
        Sign("entropy", 1 / _FAR, _NATS, 0),
    ),
    _rule(
        "summed_entropy_shift",
        Cause("The responses changed greatly, in their variety or in their length", check=_READ),
        Sign("summed_entropy", _FAR, records=0),
        Sign("summed_entropy", 1 / _FAR, 0, 0, records=0),
        logs_only=True,
    ),
    _rule(
        "length_rising",
        Cause("Responses grow for no more reward", check="Read a few for repetition."),
        Sign("response_tokens", _FAR, _COUNT, 0),
        Sign("truncated", 1, _CUT_OFF, 0),
        behaviour=True,
    ),
    _habit("length_falling", "response_tokens", "The policy learned to say far less"),
    _habit("turns_falling", "turns", "The policy learned to end its episodes early"),
    _habit("tool_calls_falling", "tool_calls", "The policy learned to do without its tools"),
    _vice(
        "tool_errors",
        Cause("A tool is failing, or the policy has come to call it wrongly"),
        "read the errors in a few episodes, and try one of those calls by hand",
    ),
    _vice(
        "void_turns",
        Cause("The policy wastes turns, which often comes before a collapse", ("lr",)),
        "read a few episodes; if their turns are cut off, allow each more tokens",
    ),
    _vice(
        "repeated_turns",
        Cause("The policy is stuck on one action", ("entropy_on",)),
        "check that repeating an action earns nothing",
    ),
    _vice(
        "turn_limit",
        Cause("The policy no longer brings its episodes to an end"),
        "check that a longer episode earns no more, or allow more turns",
    ),
    _rule(
        "kl_jump",
        Cause("The policy leapt away from the reference model", ("lr", "kl")),
        Sign("kl", _FAR, _NATS, 0),
        Sign("kl", _FAR, _GONE * _NATS),
    ),
    _rule(
        "kl_climbing",
        Cause("The policy keeps moving away from the reference model", ("kl",)),
        Sign("kl", 1, 2 * _NATS, 0),
        Sign("summed_kl", 1, _NATS * _TOKENS, 0),
        logs_only=True,
    ),
    _rule(
        "gradient_explosion",
        Cause("The gradients have exploded, which often comes before a collapse", ("lr",)),
        Sign("grad_norm", _GONE),
    ),
    _limit("kl_negative", "kl", -_KL_ERROR, "KL is negative, at {:.3g}", cause=NEGATIVE_KL),
    _limit(
        "summed_kl_negative",
        "summed_kl",
        -_NATS * _TOKENS,
        "KL is negative, at {:.3g} a response",
        cause=NEGATIVE_KL,
        logs_only=True,
    ),
    _limit(
        "engine_gap",
        "engine_kl",
        _KL_ERROR,
        "the rollout engine and the trainer disagree by {:.3g} nats a token",
        advice="check that the engine and the trainer use the same weights and precision",
        cause=Cause(
            "The trainer learns from samples that are not its own policy's",
            ("correction",),
            "Check that the engine gets the newest weights, and uses the trainer's precision, "
            "temperature and chat template.",
        ),
    ),
    Rule(
        "mode_collapse",
        Check(mode_collapse, ("kl", "summed_kl")),
        cause=Cause(
            "The policy left the reference model for a few fixed responses",
            ("kl", "entropy_on"),
            "Read its responses, and try it on held-out prompts: it may be gaming the reward.",
        ),
        logs_only=True,
    ),
    Rule(
        "host_memory_growing",
        Check(host_memory_growing, ("host_memory_gb",)),
        cause=Cause(
            "Something leaks memory on the host, which no GPU setting changes",
            check="Watch which process grows: the reward function and its subprocesses, the data "
            "loader's workers and the rollout engine are the usual ones. Until it is found, save "
            "often and restart the job before the host is full.",
        ),
        logs_only=True,
    ),
)
