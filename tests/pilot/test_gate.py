"""The gate beside rewards that are noisy, or that change, over many made-up runs."""

import math
import random

import pytest

from autotune.run.gate import Gate, GateState
from tests.judge.test_health import policy
from trainer.knobs import Knobs
from trainer.signals import Signals


class Scored:
    """A learner whose odd-numbered responses are right, and whose reward is `change` of that."""

    def __init__(self, wrong=0.0, seed=0, patience=30):
        self.knobs, self.change = Knobs(lr=1.0, kl_coef=0.0), lambda reward: reward
        self.wrong, self.rng, self.step, self.incidents = wrong, random.Random(seed), 0, []
        self.gate = Gate(self, patience)
        self.gate.vouch(0, policy(self.rescore(range(64)), responses=("",) * 64))

    def rescore(self, rows):
        return [self.change(abs(row % 2 - (self.rng.random() < self.wrong))) for row in rows]

    def rescore_extremes(self, rollouts):
        return self.change(0.0), self.change(1.0)

    def screen(self, steps=1, **signals):
        for _ in range(steps):
            self.step += 1
            rewards = [r for r in self.rescore(range(32)) if math.isfinite(r)]
            seen = {"reward_min": min(rewards), "reward_max": max(rewards)} if rewards else {}
            mean = sum(rewards) / len(rewards) if rewards else None
            batch = Signals(self.step, **{"reward": mean, **seen, **signals})
            for action in self.gate.screen(batch, None):
                self.knobs = action.apply(self.knobs)
                self.incidents.append((action.incident.rule, action.kind))
        return self


@pytest.mark.parametrize("wrong", [0.05, 0.15])
def test_a_noisy_checker_pauses_at_most_one_long_run_in_twenty(wrong):
    assert sum(bool(Scored(wrong, seed).screen(300).incidents) for seed in range(20)) <= 1


def test_a_judge_that_never_repeats_itself_is_seldom_called_changed():
    def judged(seed):
        run = Scored(seed=seed)
        run.change = lambda reward: reward / 2 + run.rng.gauss(0, 0.3)
        run.gate.state = GateState()
        run.gate.vouch(0, policy(run.rescore(range(64)), responses=("",) * 64))
        return run.screen(100)

    assert sum(bool(judged(seed).incidents) for seed in range(40)) <= 2


def test_other_prompts_are_no_change_of_the_reward():
    run = Scored().screen(10, reward=0.79).screen(1, reward=0.3).screen(1, reward=0.8)
    assert not run.incidents


@pytest.mark.parametrize(
    ("change", "rule", "pauses"),
    [
        (lambda reward: 1 - reward, "reward_changed", True),
        (lambda reward: 0.0, "invalid_reward", True),
        (lambda reward: math.nan, "invalid_reward", True),
        (lambda reward: reward - 1, "reward_changed", False),
        (lambda reward: 3 * reward - 100, "reward_changed", False),
    ],
)
def test_a_change_shows_through_noise_and_pauses_unless_the_ranking_holds(change, rule, pauses):
    run = Scored(0.02).screen(20)
    sound, run.change = run.change, change
    assert run.screen(6).gate.pauses is pauses
    assert run.incidents == [(rule, "adjust" if pauses else "note")]
    run.change = sound
    assert not run.screen().gate.pauses


def test_outliers_are_clipped_while_they_last_and_learning_goes_on():
    run = Scored().screen(4).screen(3, reward=30.0, reward_max=1000.0)
    assert (run.knobs.reward_clip, run.gate.pauses) == ((0, 1), False)
    assert run.screen().knobs.reward_clip is None


def test_a_prize_that_is_earned_again_is_no_outlier():
    run = Scored().screen(4)
    run.rescore_extremes = lambda _: (0.0, 5000.0)
    assert not run.screen(reward=80.0, reward_max=5000.0).incidents


@pytest.mark.parametrize(
    ("change", "last"), [(lambda reward: 1 - reward, "note"), (lambda reward: math.nan, "stop")]
)
def test_patience_is_bounded(change, last):
    run = Scored(patience=3).screen(7)
    run.change = change
    assert [kind for _, kind in run.screen(4).incidents] == ["adjust", last]
