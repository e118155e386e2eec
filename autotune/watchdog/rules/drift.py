"""Slow drift, judged by its trend, so that a KL or an entropy summed over the response will do."""

from autotune.watchdog.history import Track
from autotune.watchdog.noise import mean, median, noise
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

# For each unit of KL: a rise that is worth a word, and a level that no sound policy needs.
_KL_SCALES = {"kl": (0.25, 0.5), "summed_kl": (2.0, 25.0)}
_NEGATIVE_SUM = -1.0
"""Nats. TRL's first PPO trainer warns below this too."""
_LEFT_OF_ENTROPY = 0.15
_RECENT, _SPAN = 5, 40


def kl_climbing(run: RunView) -> Verdict | None:
    """KL grows in every run. That is a sign once the reward has stopped paying for it."""
    name = "kl" if run.history["kl"] else "summed_kl"
    track, held = run.history[name], 0.6 if "kl_climbing" in run.standing else 1
    if len(track) < 3 * _RECENT or "kl_jump" in run.standing:
        return None
    values, since = track.last(_SPAN), track.steps[-_SPAN:][_RECENT]
    before, now = median(values[:_RECENT]), median(values[-_RECENT:])
    if now <= 0 or now - before < held * max(_KL_SCALES[name][0], before / 4):
        return None
    if now - before < held * 2 * noise(values):
        return None
    if _validates_higher(run) or (run.reward_rose(since) and now < 4 * _KL_SCALES[name][1]):
        return None
    seen = f"KL has climbed from {_start(track):.3g} to {now:.3g}, and is still climbing"
    return run.verdict("kl_climbing", "warning", seen, since, before=before, after=now)


def summed_kl_negative(run: RunView) -> Verdict | None:
    track = run.history["summed_kl"]
    values = track.last(_RECENT)
    if len(values) < _RECENT or max(values) >= 0 or mean(values) > _NEGATIVE_SUM:
        return None
    seen = f"KL is negative, at {values[-1]:.3g} a response"
    onset = track.steps[-_RECENT]
    return run.verdict("summed_kl_negative", "warning", seen, onset, after=values[-1])


def summed_entropy_shift(run: RunView) -> Verdict | None:
    track, factor = run.history["summed_entropy"], run.config.detectors.entropy_factor
    if len(track) < 2 * _RECENT or track.first <= 0:
        return None
    start, recent = median(track.values[:_RECENT]), track.last(_RECENT)
    rose = min(recent) > factor * start > 0
    if not rose and (max(recent) > start / factor or run.reward_rose(track.steps[_RECENT])):
        return None
    now = median(recent)
    seen = f"entropy, summed over the response, went from {start:.3g} to {now:.3g}"
    onset = track.steps[-_RECENT]
    return run.verdict("summed_entropy_shift", "warning", seen, onset, before=start, after=now)


def mode_collapse(run: RunView) -> Verdict | None:
    """The training reward cannot vouch for such a policy, which may have found one trick."""
    history, held = run.history, 0.6 if "mode_collapse" in run.standing else 1
    name = "kl" if history["kl"] else "summed_kl"
    kl, entropy = history[name], history["entropy"] or history["summed_entropy"]
    if min(len(kl), len(entropy)) < 2 * _RECENT:
        return None
    far, left = median(kl.last(_RECENT)), median(entropy.last(_RECENT))
    line = max(_KL_SCALES[name][1], 4 * _start(kl))
    if far < held * line or held * left >= _LEFT_OF_ENTROPY * _start(entropy):
        return None
    if _validates_higher(run):
        return None
    seen = (
        f"KL ran from {_start(kl):.3g} to {far:.3g} while entropy fell from "
        f"{_start(entropy):.3g} to {left:.3g}"
    )
    onset = next((s for s, value in zip(kl.steps, kl.values, strict=True) if value >= line), None)
    return run.verdict("mode_collapse", "alarm", seen, onset, kl=far, entropy=left)


def _start(track: Track) -> float:
    return median(track.values[:3])


def _validates_higher(run: RunView) -> bool:
    """Whether a recent validation is above the first, and near the best."""
    scores = run.history["score"]
    if len(scores) < 2 or scores.values[-1] <= scores.first:
        return False
    return scores.values[-1] - scores.first >= (max(scores.values) - scores.first) / 2


_KLS = tuple(_KL_SCALES)
NEGATIVE_KL = Cause(
    "A true KL is never negative, so the tokens that are scored are not the policy's own samples, "
    "and the penalty pays it to drift",
    ("estimator",),
    "Check the generation settings: no top_k, top_p, min_length, repetition penalty or forced "
    "tokens, and no tool output or re-tokenized text among the scored tokens.",
)
DRIFTS = (
    Rule(
        "kl_climbing",
        Check(kl_climbing, _KLS),
        cause=Cause("The policy keeps moving away from the reference model", ("kl",)),
        logs_only=True,
    ),
    Rule(
        "summed_kl_negative",
        Check(summed_kl_negative, ("summed_kl",)),
        cause=NEGATIVE_KL,
        logs_only=True,
    ),
    Rule(
        "summed_entropy_shift",
        Check(summed_entropy_shift, ("summed_entropy",)),
        cause=Cause(
            "The responses changed greatly, in their variety or in their length",
            check="Read a few of them.",
        ),
        logs_only=True,
    ),
    Rule(
        "mode_collapse",
        Check(mode_collapse, _KLS),
        cause=Cause(
            "The policy left the reference model for a few fixed responses",
            ("kl", "entropy_on"),
            "Read its responses, and try it on held-out prompts: it may be gaming the reward.",
        ),
        logs_only=True,
    ),
)
