"""Runs in which nothing more can be learned: numbers that are not finite, and no signal."""

from autotune.watchdog.change import FEW
from autotune.watchdog.noise import mean, median, noise
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.rules.collapse import MATERIAL
from autotune.watchdog.verdict import Severity, Verdict
from autotune.watchdog.view import RunView

_LOSSES = {"policy_loss": "the loss", "value_loss": "the value loss"}
# Trainers skip a step whose gradient overflows, and TRL prints 0 for a loss that is NaN.
_LASTING = {"grad_norm": "the gradient norm", "reward": "the reward"}
_DRIVING = _LASTING | {
    "critic_grad_norm": "the critic's gradient norm",
    **dict.fromkeys(("kl", "summed_kl"), "KL"),
    "update_kl": "update KL",
    **dict.fromkeys(("entropy", "summed_entropy"), "entropy"),
    "lr": "the learning rate",
    "kl_coef": "the KL coefficient",
}
_STALLED_STEPS = 20
"""Steps with nothing to learn from, after which a first success is no longer to be expected."""
_NEXT_TO_NONE = 0.02
"""A share of successes, or of prompts that teach, that is too small to learn from."""


def non_finite(run: RunView) -> Verdict | None:
    broken = run.history.not_finite
    for name, what in _LOSSES.items():
        if name in broken:
            return run.verdict("non_finite", "alarm", f"{what} is not finite", broken[name][0])
    for name, what in _LASTING.items():
        if name in broken and broken[name][1] >= FEW:
            since, count = broken[name]
            seen = f"{what} has not been finite since step {since}"
            # A column that never held a number may be the logger's fault.
            severity: Severity = "alarm" if run.history[name] else "warning"
            return run.verdict("non_finite", severity, seen, since, records=count)
    return None


def not_a_number(run: RunView) -> Verdict | None:
    """One NaN passes with the next number. Several stand for a while after the last."""
    history, old = run.history, run.standing.get("not_a_number")
    names = [name for name in history.not_finite if name in _DRIVING]
    if "non_finite" in run.standing:
        return None
    if not names:
        again = old and old.evidence["records"] > 1
        return old if old and again and history.since_rewind - old.evidence["last"] <= FEW else None
    onset, streak = history.not_finite[names[0]]
    records = max(streak, old.evidence["records"] + 1 if old else 0)
    what = " and ".join(dict.fromkeys(_DRIVING[name] for name in names))
    when = f"{records:.0f} times" if records > 1 else f"at step {onset}"
    if streak > 1 and not history[names[0]]:
        when = "in every record"
    seen = f"{what} {'were' if ' and ' in what else 'was'} NaN or infinite {when}"
    return run.verdict(
        "not_a_number", "warning", seen, onset, records=records, last=history.since_rewind
    )


def stalled(run: RunView) -> Verdict | None:
    """A run that has learned all there is also has no signal, so only one with no gain stalls."""
    track, since = run.history["reward"], run.history.latest.step - _STALLED_STEPS + 1
    if len(track) < FEW or track.steps[0] > since or "collapse" in run.standing:
        return None
    count = max(FEW, len(track.between(since)))
    seen = _no_signal(run, track.last(count))
    if seen is None or _has_gained(track.values, count):
        return None
    onset = run.standing["stalled"].onset_step if "stalled" in run.standing else track.steps[-count]
    return run.verdict(
        "stalled", "warning", f"{seen} since step {onset}", onset, reward=track.values[-1]
    )


def _no_signal(run: RunView, rewards: list[float]) -> str | None:
    history, count = run.history, len(rewards)
    few = _NEXT_TO_NONE * (2 if "stalled" in run.standing else 1)
    if min(rewards) == max(rewards) and not any(history["reward_variance"].last(count)):
        return f"no response beats another: reward has been {rewards[0]:.3g}"
    if min(rewards) == 0 == median(rewards) and mean(rewards) < few:
        return "reward has mostly been 0"
    groups, norms = history["no_signal_groups"].last(count), history["grad_norm"].last(count)
    if len(groups) == count and 1 - mean(groups) <= few:
        return f"all responses to {mean(groups):.0%} of prompts have got the same reward"
    return "the gradient has been 0" if len(norms) == count and not any(norms) else None


def _has_gained(values: list[float], count: int) -> bool:
    """Whether reward is above its start, or is near the full mark of a score from 0 to 1."""
    now, start = mean(values[-count:]), mean(values[: max(1, min(FEW, len(values) - count))])
    solved = 1 - MATERIAL <= now <= 1 == max(values) > min(values)
    return solved or now - start > max(_NEXT_TO_NONE * max(1, abs(now)), noise(values))


STALLED = Rule("stalled", Check(stalled, ("reward",)))
NON_FINITE = Rule(
    "non_finite",
    Check(non_finite, (*_LOSSES, *_LASTING)),
    title="value not finite",
    cause=Cause(
        "The update overflowed",
        ("lr",),
        "Train in bf16 rather than fp16, and check that no reward is NaN.",
    ),
    ruins=True,
)
NOT_A_NUMBER = Rule(
    "not_a_number",
    Check(not_a_number, tuple(_DRIVING)),
    cause=Cause(
        "A number that drives learning could not be computed",
        check="An update with a NaN in it is skipped, or ruins the weights. Train in bf16 "
        "rather than fp16, and look for a response with no scored tokens (an empty one, or "
        "one that is masked for being cut off) and for a reward that returns NaN.",
    ),
    logs_only=True,
)
