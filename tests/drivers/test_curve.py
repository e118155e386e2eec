"""What is made of a trainer that is known only by its log."""

import pytest

from autotune.judge import learned as learning
from autotune.outside.curve import LoggedCurve
from autotune.report.advice import advice_for
from autotune.store.run_records import RunResult
from tests.pilot.support import small
from trainer.signals import Signals


def records(first, last, kl=0.01):
    """A training reward that rises smoothly, between two validations."""
    steps = [
        Signals(step, step, reward=0.3 + step / 100, kl=kl, score=last if step == 40 else None)
        for step in range(1, 41)
    ]
    return [Signals(0, 0, score=first), *steps]


def standing(*arguments, **keywords):
    return LoggedCurve(small(), None, records(*arguments, **keywords)).standing()


@pytest.mark.parametrize(
    ("first", "last", "fell"), [(4 / 30, 3 / 30, False), (660 / 1319, 541 / 1319, True)]
)
def test_a_fall_in_validation_is_weighed_by_the_size_of_its_set(first, last, fell):
    assert bool(standing(first, last).problems) == fell


@pytest.mark.parametrize(("logged", "kl"), [(0.0, None), (0.02, 0.02)])
def test_a_kl_that_is_always_zero_was_not_measured_and_so_wins_no_tie(logged, kl):
    assert standing(0.2, 0.6, kl=logged).kl == kl


@pytest.mark.parametrize(
    ("score", "validated", "learned"), [(0.48, True, None), (0.6, True, True), (0.48, False, True)]
)
def test_a_rising_training_reward_is_no_gain_if_validation_did_not_rise(score, validated, learned):
    figures = {"initial_score": 0.5, "score": score, "validated": validated, "kl": 0.1}
    result = RunResult(status="completed", healthy=True, returned_step=40, **figures)
    result = learning.concluded(result, small(), records(0.5, score))
    assert result.learned is learned
    advice = advice_for(result, small(), records(0.5, score), [])
    assert any("0.480, down from 0.500" in line for line in advice) == (not learned)
