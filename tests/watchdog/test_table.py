"""Every row of the table has a case that fires, and a near miss that does not."""

import math

import pytest

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals


def fired(columns, config=None):
    """The rules that fire on records given as a list, or a constant, for each signal."""
    count = max((len(v) for v in columns.values() if isinstance(v, list)), default=12)
    watchdog = Watchdog(config or WatchdogConfig(), detectors=False, table=True)
    verdicts = []
    for index in range(count):
        row = {name: v[index] if isinstance(v, list) else v for name, v in columns.items()}
        verdicts += watchdog.observe(Signals(step=index + 1, **row))
    return verdicts


RISING = [0.1 + 0.01 * step for step in range(8)]
CASES = [
    ("kl_high", {"kl": 0.151}, {"kl": 0.149}),
    ("kl_high", {"kl": [0.1, 0.1, 0.1, 0.31]}, {"kl": [0.1, 0.1, 0.1, 0.29]}),
    ("kl_elevated", {"kl": 0.101}, {"kl": 0.099}),
    ("kl_elevated", {"kl": 0.149}, {"kl": 0.151}),
    ("kl_runaway", {"kl": [0.21] * 20}, {"kl": [0.21] * 16 + [0.19] * 4 + [0.21] * 16}),
    ("kl_critical", {"kl": 0.31}, {"kl": 0.29}),
    ("kl_critical", {"policy_loss": [0.1, math.nan]}, {"policy_loss": [0.1, 1e30]}),
    ("kl_low", {"kl": 0.009}, {"kl": 0.011}),
    ("kl_low", {"kl": [0.001] * 12}, {"kl": [0.001] * 8}),
    ("kl_unsteady", {"kl": [0.065, 0.115] * 2}, {"kl": [0.075, 0.105] * 2}),
    ("kl_unsteady", {"kl": [0.05, 0.12] * 2}, {"kl": [0.04, 0.11] * 2}),
    ("kl_variance", {"kl_variance": 0.051}, {"kl_variance": 0.049}),
    ("entropy_low", {"entropy": 0.99}, {"entropy": 1.01}),
    ("collapse", {"kl": 0.16, "entropy": 0.09}, {"kl": 0.16, "entropy": 0.11}),
    ("collapse", {"kl": 0.16, "entropy": 0.09}, {"kl": 0.14, "entropy": 0.09}),
    ("collapse", {"reward": [1.0] * 4 + [0.59] * 8}, {"reward": [1.0] * 4 + [0.61] * 8}),
    ("collapse", {"reward": [1.0] * 4 + [0.1] * 8}, {"reward": [1.0] * 4 + [0.1] * 4 + [1.0] * 4}),
    ("reward_variance", {"reward_variance": 2.1}, {"reward_variance": 1.9}),
    (
        "reward_hacking",
        {"reward": RISING, "repetition": [0.0] * 4 + [0.31] * 4},
        {"reward": RISING, "repetition": [0.0] * 4 + [0.29] * 4},
    ),
    (
        "reward_hacking",
        {"reward": 5.1, "diversity": [0.9] * 4 + [0.1] * 4},
        {"reward": 4.9, "diversity": [0.9] * 4 + [0.1] * 4},
    ),
    ("reward_flat", {"reward": [0.5] * 24}, {"reward": [0.5] * 12 + [0.51] * 12}),
    ("critic_unfit", {"value_loss": 0.51}, {"value_loss": 0.49}),
    ("critic_unfit", {"value_loss": [9.0] * 12}, {"value_loss": [9.0] * 8 + [0.1] * 4}),
    (
        "critic_unfit",
        {"value_loss": 0.1, "explained_variance": 0.79},
        {"value_loss": 0.1, "explained_variance": 0.81},
    ),
    (
        "critic_diverged",
        {"value_loss": [0.1] * 4 + [2.6] * 4, "reward_variance": 0.25},
        {"value_loss": [0.1] * 4 + [2.4] * 4, "reward_variance": 0.25},
    ),
    ("critic_diverged", {"value_loss": [0.1, math.inf]}, {"value_loss": [900.0, 400.0, 90.0, 9.0]}),
    ("perplexity", {"perplexity": [20.0, 31.0]}, {"perplexity": [20.0, 29.0]}),
    ("perplexity", {"perplexity": [20.0, 60.0]}, {"perplexity": [60.0, 20.0]}),
]


@pytest.mark.parametrize(("rule", "breach", "near_miss"), CASES)
def test_a_row_fires_on_a_breach_and_not_on_a_near_miss(rule, breach, near_miss):
    assert rule in {verdict.rule for verdict in fired(breach)}
    assert rule not in {verdict.rule for verdict in fired(near_miss)}


def test_a_breach_is_a_note_once_a_check_with_its_numbers():
    verdicts = fired({"kl": 0.17})
    assert [(v.step, v.severity) for v in verdicts] == [(4, "note"), (8, "note"), (12, "note")]
    assert verdicts[0].seen == "mean KL was 0.17, above 0.15"


@pytest.mark.parametrize(
    ("columns", "seen"),
    [
        ({"entropy": 0.19996}, "entropy was 0.19996, below 0.2"),
        ({"kl": 0.15004}, "mean KL was 0.15004, above 0.15"),
        ({"value_loss": 0.5002}, "value loss was 0.5002, above 0.5"),
        ({"kl": -1.9e-6}, "mean KL was 0, below 0.01"),
        ({"reward": [1.5] * 12 + [0.8] * 12}, "mean reward went from 1.5 to 0.8 over 12 steps"),
    ],
)
def test_a_breach_never_contradicts_its_own_numbers(columns, seen):
    assert seen in {verdict.seen for verdict in fired(columns)}


def test_thresholds_are_settings():
    config = WatchdogConfig.model_validate({"table": {"kl_high": 0.05, "check_steps": 6}})
    assert [(v.rule, v.step) for v in fired({"kl": 0.06}, config)] == [
        ("kl_high", 6),
        ("kl_high", 12),
    ]


def test_a_run_inside_the_healthy_bands_breaches_nothing():
    healthy = {"kl": 0.05, "entropy": 1.5, "reward_variance": 0.2, "value_loss": 0.1}
    assert not fired({**healthy, "reward": [step / 100 for step in range(1, 49)]})
