import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.drivers.snapshots import thin
from autotune.pilot import health
from autotune.watchdog.config import WatchdogConfig
from trainer.interface import Evaluation


def policy(rewards=(0.0, 1.0) * 50, **measures):
    ordinary = {
        "score_error": 0.05,
        "lengths": (5,) * len(rewards),
        "finite": True,
        "kl": 0.1,
        "entropy": 1.0,
        "repetition": 0.05,
        "diversity": 0.9,
        "perplexity": None,
        "monitor_rewards": None,
        "samples": (),
    }
    return Evaluation(score=fmean(rewards), rewards=tuple(rewards), **ordinary | measures)


def losing(count):
    """The ordinary policy, wrong on `count` more prompts."""
    return (0.0,) * 2 * count + (0.0, 1.0) * (50 - count)


@pytest.mark.parametrize(
    ("rule", "sick", "near_miss"),
    [
        ("non_finite", policy(finite=False), policy((1.0,) * 100, kl=40.0)),
        ("collapse", policy(kl=1.1), policy(kl=0.9)),
        ("degenerate_text", policy((1.0,) * 100, repetition=0.4), policy(repetition=0.3)),
        ("degenerate_text", policy((1.0,) * 100, diversity=0.2), policy(diversity=0.3)),
        ("score_falling", policy(losing(10)), policy(losing(8))),
        ("reward_hacking", policy(monitor_rewards=losing(10)), policy(monitor_rewards=losing(8))),
        ("invalid_reward", policy((math.nan,) * 100), policy((1.0,) * 100, entropy=0.0)),
    ],
)
def test_each_problem_is_found_and_a_near_miss_is_healthy(rule, sick, near_miss):
    start = policy(monitor_rewards=losing(0))
    assert [found for found, _ in health.problems(sick, start, WatchdogConfig())] == [rule]
    assert not health.problems(near_miss, start, WatchdogConfig())


@pytest.mark.parametrize("right_at_start", [0, 1, 3, 8, 9, 30])
@pytest.mark.parametrize("moved", [{"kl": 9.4}, {"perplexity": 900.0}])
def test_a_ruined_model_is_unhealthy_however_little_it_had_to_lose(right_at_start, moved):
    start = policy([float(n < right_at_start) for n in range(64)], perplexity=3.0)
    assert health.problems(policy([0.0] * 64, **moved), start, WatchdogConfig())


def test_a_lead_is_a_paired_t_statistic_that_skips_failed_rewards():
    # The gaps 1, 2, 3 have mean 2 and standard error 1 / sqrt(3).
    assert health.lead([2, 4, math.nan, 9], [1, 2, 0, 6]) == pytest.approx(2 * math.sqrt(3))
    assert health.lead([1, 1], [1, 1]) == 0


@pytest.mark.parametrize("real_gain", [0.0, 0.3])
def test_a_gain_that_length_explains_is_taken_out(real_gain):
    short, long = (2, 4, 6), (7, 9, 14)
    before = policy([0.1 * n for n in short], lengths=short)
    after = policy([0.1 * n + real_gain for n in long], lengths=long)
    assert health.equal_length_gain(before, after) == pytest.approx(real_gain)


@given(st.integers(2, 8), st.integers(1, 300))
def test_the_ladder_is_bounded_and_keeps_both_ends(keep, steps):
    ladder = [0]
    for step in range(1, steps + 1):
        ladder = thin([*ladder, step], keep)
    assert (len(ladder), ladder[0], ladder[-1]) == (min(keep, steps + 1), 0, steps)


def test_a_late_alarm_loses_work_in_proportion_to_its_lag():
    ladder, losses = [0], []
    for step in range(2, 2000, 2):
        ladder = thin([*ladder, step], WatchdogConfig().snapshots.keep)
        losses += [step - max(at for at in ladder if at <= step - 35)] if step > 35 else []
    assert fmean(losses) < 4 * 35
