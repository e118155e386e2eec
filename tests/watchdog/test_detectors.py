"""Each detector has a case that fires, and a near miss that does not."""

import math
import random

import pytest

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals


def level(value, count, spread=0.0, seed=0):
    rng = random.Random(f"{value} {count} {seed}")
    return [value + rng.gauss(0, spread) for _ in range(count)]


def ramp(start, end, count, spread=0.0):
    steps = [start + (end - start) * (n + 1) / count for n in range(count)]
    return [value + error for value, error in zip(steps, level(0, count, spread), strict=True)]


def watch(every=1, config=None, **columns):
    watchdog, verdicts = Watchdog(config or WatchdogConfig()), []
    for index, values in enumerate(zip(*columns.values(), strict=True), 1):
        verdicts += watchdog.observe(
            Signals(index * every, **dict(zip(columns, values, strict=True)))
        )
    return watchdog, verdicts


FLAT = level(0.5, 40, 0.02)
RISING = level(0.3, 10, 0.02) + ramp(0.3, 0.9, 30, 0.02)
NAN = math.nan


def sparse(*values):
    """Measured at every tenth step, as validation is."""
    return [item for value in values for item in [None] * 9 + [value]]


def shift(before, after):
    return level(before, 30, abs(before) / 20) + level(after, 10, abs(before) / 20)


# The rule, its severity and onset, the columns that fire it, and those that must not.
CASES = [
    ("collapse", "alarm", 31, {"reward": shift(0.8, 0.1)}, {"reward": shift(0.8, 0.7)}),
    ("collapse", "alarm", 31, {"reward": shift(-1, -3)}, {"reward": shift(-3, -1)}),
    (
        "collapse",
        "alarm",
        2,
        {"reward": [0.4] + [0.0] * 9},
        {"reward": [0.4, 0, 0, 0, 0.5, 0, 0, 0]},
    ),
    (
        "reward_falling",
        "warning",
        31,
        {"reward": shift(0.8, 0.54)},
        {"reward": [*level(0.8, 30, 0.04), 0.3, *level(0.8, 9, 0.04)]},
    ),
    ("entropy_rising", "warning", 31, {"entropy": shift(0.3, 2)}, {"entropy": shift(0.01, 0.08)}),
    (
        "entropy_falling",
        "warning",
        31,
        {"entropy": shift(1, 0.2), "reward": FLAT},
        {"entropy": ramp(1, 0.05, 40), "reward": RISING},
    ),
    (
        "length_falling",
        "warning",
        31,
        {"response_tokens": shift(320, 20), "reward": shift(0.3, 0.9)},
        {"response_tokens": shift(320, 80), "reward": shift(0.3, 0.9)},
    ),
    (
        "turns_falling",
        "warning",
        31,
        {"turns": shift(8, 2), "reward": shift(0.5, 0.56)},
        {"turns": shift(8, 2), "reward": shift(0.5, 0.9)},
    ),
    (
        "tool_calls_falling",
        "warning",
        31,
        {"tool_calls": shift(3, 0), "reward": FLAT},
        {"tool_calls": shift(3, 2), "reward": FLAT},
    ),
    (
        "length_rising",
        "warning",
        31,
        {"response_tokens": shift(200, 700), "reward": FLAT},
        {"response_tokens": shift(200, 700), "reward": shift(0.5, 0.8)},
    ),
    (
        "length_rising",
        "warning",
        31,
        {"truncated": shift(0.05, 0.9)},
        {"truncated": shift(0.05, 0.3)},
    ),
    (
        "length_falling",
        "warning",
        31,
        {"response_tokens": shift(200, 20), "reward": FLAT},
        {"response_tokens": shift(200, 150), "reward": FLAT},
    ),
    ("kl_negative", "warning", 31, {"kl": shift(0.02, -0.2)}, {"kl": level(-0.003, 40, 0.004)}),
    (
        "kl_jump",
        "warning",
        31,
        {"kl": shift(0.05, 0.9), "reward": FLAT},
        {"kl": ramp(0, 0.6, 40), "reward": RISING},
    ),
    (
        "gradient_explosion",
        "warning",
        31,
        {"grad_norm": shift(1, 100)},
        {"grad_norm": [0, 0, 0, 1, 0, 1, 0, 0, 900, 1] * 4},
    ),
    (
        "engine_gap",
        "warning",
        31,
        {"engine_kl": shift(0.001, 0.1)},
        {"engine_kl": shift(0.001, 0.005)},
    ),
    (
        "degenerate_text",
        "alarm",
        31,
        {"repetition": shift(0.05, 0.8)},
        {"repetition": shift(0.5, 0.6)},
    ),
    (
        "degenerate_text",
        "alarm",
        31,
        {"diversity": shift(0.9, 0.05)},
        {"diversity": shift(0.9, 0.5)},
    ),
    (
        "reward_hacking",
        "alarm",
        21,
        {"reward": RISING, "monitor_score": sparse(0.6, 0.62, 0.2, 0.1)},
        {"reward": RISING, "monitor_score": sparse(0.6, 0.62, 0.55, 0.6)},
    ),
    (
        "score_falling",
        "alarm",
        21,
        {"score": sparse(0.5, 0.8, 0.4), "score_error": sparse(0.03, 0.03, 0.03)},
        {"score": sparse(0.5, 0.8, 0.4), "score_error": sparse(0.2, 0.2, 0.2)},
    ),
    (
        "non_finite",
        "alarm",
        3,
        {"policy_loss": [0.1, 0.1, NAN]},
        {"policy_loss": [0.1] * 8, "explained_variance": [NAN] * 8, "kl": [NAN] * 8},
    ),
    (
        "non_finite",
        "alarm",
        2,
        {"grad_norm": [1] + [math.inf] * 6},
        {"grad_norm": [1, NAN, NAN, 1, NAN, 1]},
    ),
    ("stalled", "warning", 1, {"reward": [0.0] * 20}, {"reward": [0.0] * 12 + ramp(0, 0.4, 20)}),
    (
        "stalled",
        "warning",
        1,
        {"reward": FLAT, "no_signal_groups": [1.0] * 40},
        {"reward": ramp(0.3, 1, 10) + [1.0] * 30, "no_signal_groups": [0.2] * 10 + [1.0] * 30},
    ),
    (
        "stalled",
        "warning",
        1,
        {"reward": FLAT, "grad_norm": [0.0] * 40},
        {"reward": FLAT, "grad_norm": [0.0, 0.0, 0.0, 0.3] * 10},
    ),
]


@pytest.mark.parametrize(("rule", "severity", "onset", "fires", "near_miss"), CASES)
def test_fires_once_and_not_on_a_near_miss(rule, severity, onset, fires, near_miss):
    [verdict] = [verdict for verdict in watch(**fires)[1] if verdict.rule == rule]
    assert verdict.severity == severity
    assert abs(verdict.onset_step - onset) <= 1
    assert watch(**near_miss)[1] == []


def test_a_falling_independent_score_is_not_hacking_while_the_reward_falls_too():
    verdicts = watch(reward=ramp(0.6, 0.5, 40, 0.01), monitor_score=sparse(0.6, 0.62, 0.2, 0.1))[1]
    assert "reward_hacking" not in [verdict.rule for verdict in verdicts]


def test_the_same_fall_is_noise_in_a_noisier_run():
    def rewards(spread):
        return level(0.6, 30, spread) + level(0.25, 4, spread)

    assert "collapse" in watch(reward=rewards(0.03))[0].standing
    assert watch(reward=rewards(0.3))[1] == []


def test_a_few_zeros_are_everyday_with_one_prompt_a_step():
    rng = random.Random(3)
    rewards = [float(rng.random() < 0.85) for _ in range(400)]
    assert watch(reward=rewards + [0.0] * 3)[1] == []
    assert "collapse" in watch(reward=rewards + [0.0] * 8)[0].standing


@pytest.mark.parametrize("responses", [4, 8, 32, 128])
@pytest.mark.parametrize("at", [0, 1, 5, 30])
@pytest.mark.parametrize("failure", [0, -1])
def test_one_success_followed_by_none_is_no_fall(responses, at, failure):
    rewards = [failure + (step == at) / responses for step in range(300)]
    assert {verdict.rule for verdict in watch(reward=rewards)[1]} <= {"stalled"}


def test_a_brief_peak_is_no_level_and_a_held_one_is():
    def standing(held):
        rewards = level(0.45, 80 - held, 0.1) + level(0.7, held, 0.1) + level(0.5, 120, 0.05)
        return watch(reward=rewards)[0].standing.keys()

    assert (standing(5), standing(60)) == (set(), {"reward_falling"})


def test_a_change_of_behaviour_stands_for_as_long_as_it_lasts_and_an_early_sign_lapses():
    def moved(before, after):
        return level(before, 100, before / 20) + level(after, 3000, after / 20)

    watchdog, verdicts = watch(response_tokens=moved(320, 60), grad_norm=moved(1, 30))
    assert sorted(verdict.rule for verdict in verdicts) == ["gradient_explosion", "length_falling"]
    assert watchdog.standing.keys() == {"length_falling"}


def test_a_burst_of_outliers_sets_no_level_to_fall_from():
    assert watch(reward=FLAT + [1000.0] * 3 + level(0.5, 200, 0.02))[1] == []


def test_a_slow_decline_is_a_collapse_too():
    watchdog, _ = watch(reward=level(0.8, 100, 0.03) + ramp(0.8, 0.1, 600, 0.03))
    assert 80 <= watchdog.standing["collapse"].onset_step <= 200


def test_an_alarm_passes_when_the_reward_comes_back_and_can_fire_again():
    once = shift(0.8, 0.1) + level(0.8, 30, 0.04)
    assert watch(reward=once)[0].standing == {}
    verdicts = watch(reward=once + level(0.1, 10, 0.04))[1]
    assert [v.onset_step for v in verdicts if v.rule == "collapse"] == [31, 71]


def test_an_early_sign_brings_the_alarm_forward():
    rewards = level(0.8, 30, 0.03) + ramp(0.8, 0.1, 20, 0.03)
    entropy = level(0.2, 28) + level(3, 22)
    alone = watch(reward=rewards)[0].standing["collapse"]
    assert watch(reward=rewards, entropy=entropy)[0].standing["collapse"].step < alone.step


def test_a_collapse_late_in_a_long_run_is_seen_at_once():
    verdict = watch(reward=level(0.8, 9000, 0.03) + level(0.1, 20, 0.03))[0].standing["collapse"]
    assert verdict.onset_step == 9001
    assert verdict.step <= 9010


def test_fewer_sigmas_act_earlier():
    rewards = level(0.6, 40, 0.15) + level(0.25, 40, 0.15)
    steps = [
        watch(reward=rewards, config=WatchdogConfig(detectors={"sigmas": sigmas}))[0]
        .standing["collapse"]
        .step
        for sigmas in (2.5, 6)
    ]
    assert steps[0] < steps[1]
