"""Every detector. A new one is a function and a line here."""

from collections.abc import Callable

from autotune.watchdog.detectors import failures, ranges, reward, text, validation
from autotune.watchdog.detectors.scene import Scene
from autotune.watchdog.verdict import Verdict

Detector = Callable[[Scene], Verdict | None]

# Each runs when a record brings one of its signals, and sees the verdicts of those above it.
DETECTORS: tuple[tuple[Detector, tuple[str, ...]], ...] = (
    (failures.non_finite, ("policy_loss", "value_loss", "grad_norm", "reward")),
    (ranges.entropy, ("entropy",)),
    (ranges.length, ("response_tokens", "truncated")),
    (ranges.kl_jump, ("kl",)),
    (ranges.kl_negative, ("kl",)),
    (ranges.gradient_explosion, ("grad_norm",)),
    (ranges.engine_gap, ("engine_kl",)),
    (text.degenerate_text, ("repetition", "diversity")),
    (reward.falling_reward, ("reward",)),
    (failures.stalled, ("reward",)),
    (validation.score_falling, ("score",)),
    (validation.reward_hacking, ("monitor_score",)),
)
