"""Runs in which nothing more can be learned: numbers that are not finite, and no signal."""

from bisect import bisect_right

from autotune.watchdog.noise import mean, noise
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

_LOSSES = {"policy_loss": "the loss", "value_loss": "the value loss"}
# Trainers skip a step whose gradient overflows, and TRL prints 0 for a loss that is NaN.
_LASTING = {"grad_norm": "the gradient norm", "reward": "the reward"}
_LASTING_RECORDS = 5
_FEWEST_RECORDS = 5


def non_finite(run: RunView) -> Verdict | None:
    broken = run.history.not_finite
    for name, what in _LOSSES.items():
        if name in broken:
            return run.verdict("non_finite", "alarm", f"{what} is not finite", broken[name][0])
    for name, what in _LASTING.items():
        if name in broken and broken[name][1] >= _LASTING_RECORDS:
            since, count = broken[name]
            seen = f"{what} has not been finite for {count} records"
            # A column that never held a number may be the logger's fault.
            severity = "alarm" if run.history[name] else "warning"
            return run.verdict("non_finite", severity, seen, since, records=count)  # type: ignore[arg-type]
    return None


def stalled(run: RunView) -> Verdict | None:
    """A run that has learned all there is also has no signal, so only one with no gain stalls."""
    history, track = run.history, run.history["reward"]
    since = history.latest.step - run.config.detectors.stalled_steps
    if len(track) < _FEWEST_RECORDS or track.steps[0] > since + 1 or "collapse" in run.standing:
        return None
    count = max(_FEWEST_RECORDS, len(track) - bisect_right(track.steps, since))
    seen = _no_signal(run, track.last(count))
    if seen is None or _has_gained(track.values, count):
        return None
    old = run.standing.get("stalled")
    return old or run.verdict(
        "stalled", "warning", seen, track.steps[-count], reward=track.values[-1]
    )


def _no_signal(run: RunView, rewards: list[float]) -> str | None:
    history, count = run.history, len(rewards)
    low, high = min(rewards), max(rewards)
    held = 0.5 if "stalled" in run.standing else 1
    if low == high and not any(history["reward_variance"].last(count)):
        return f"reward has been {low:.3g} for {count} records, so no response beats another"
    if low == 0 and rewards.count(0) >= 0.5 * held * count and mean(rewards) * held <= 0.015:
        return f"reward was 0 in {rewards.count(0)} of {count} records: too little to learn from"
    groups, norms = history["no_signal_groups"].last(count), history["grad_norm"].last(count)
    if len(groups) == count and 1 - mean(groups) <= 0.02 / held:
        return f"for {mean(groups):.0%} of prompts, every response got the same reward"
    if len(norms) == count and not any(norms):
        return f"the gradient has been 0 for {count} records"
    return None


def _has_gained(values: list[float], count: int) -> bool:
    """Whether reward is above its start, or sits at the full mark of a score from 0 to 1."""
    now, start = mean(values[-count:]), mean(values[: max(1, min(8, len(values) - count))])
    solved = 0.9 <= now <= 1 == max(values) and min(values) < 1
    return solved or now - start > max(0.02 * abs(now), 0.016, noise(values[:32]))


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
