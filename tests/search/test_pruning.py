import math
import random

import pytest

from autotune.config.search_settings import SearchSettings
from autotune.judge.compare import Estimate
from autotune.search.pruning import Pruner, Validation
from autotune.store.run_folder import RunFolder
from trainer.signals import Signals


def at(step, score, error=0.0, by_prompt=(), problem=None):
    return Validation(step, Estimate(score, error, by_prompt), problem=problem)


def pruned(scores, step=10, **settings):
    pruner = Pruner(SearchSettings(**settings))
    return [bool(pruner.observe(n, at(step, score), 40)) for n, score in enumerate(scores)]


def test_asha_keeps_the_better_half_of_those_seen_so_far():
    assert pruned([0.5, 0.4, 0.45, 0.3, 0.6, 0.5]) == [False, True, False, True, False, False]


def test_the_median_rule_waits_for_three_others():
    assert pruned([0.5, 0.4, 0.3, 0.35, 0.45], scheduler="median") == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    "case", [{"step": 9}, {"step": 40}, {"scheduler": "none"}, {"pareto": True}]
)
def test_when_a_low_score_is_no_reason(case):
    assert pruned([0.9, 0.1], **case) == [False, False]


def test_a_trial_is_judged_once_at_each_rung():
    pruner = Pruner(SearchSettings())
    for step in (10, 15, 20):
        pruner.observe(0, at(step, 0.5), 40)
    assert not pruner.observe(1, at(10, 0.6), 40)
    assert not pruner.observe(1, at(15, 0.1), 40)
    assert "below the cut-off of 0.5" in pruner.observe(1, at(20, 0.1), 40).reason


@pytest.mark.parametrize("flaw", [{"healthy": False}, {"kl": 0.9}, {"kl": math.nan}])
def test_a_hacked_trial_sets_no_cutoff_and_is_pruned_whatever_its_score(flaw, tmp_path):
    pruner = Pruner(SearchSettings())
    hacked = Validation.of(
        RunFolder(tmp_path), Signals(10, score=0.99, **flaw), SearchSettings(kl_budget=0.5)
    )
    pruner.observe(0, hacked, 40)
    assert pruner.observe(1, at(10, 0.2), 40) is None
    assert pruner.observe(2, hacked, 40)


def test_a_leader_that_turns_out_hacked_loses_its_earlier_cutoffs():
    pruner = Pruner(SearchSettings())
    pruner.observe(0, at(10, 0.9), 40)
    pruner.observe(0, at(30, 0.99, problem="its policy was not healthy"), 40)
    assert pruner.observe(1, at(10, 0.2), 40) is None


@pytest.mark.parametrize(("score", "is_pruned"), [(0.522, False), (0.42, False), (0.38, True)])
def test_a_trial_within_noise_of_the_cutoff_goes_on(score, is_pruned):
    pruner = Pruner(SearchSettings())
    pruner.observe(0, at(10, 0.532, 0.058), 40)
    assert bool(pruner.observe(1, at(10, score, 0.058), 40)) == is_pruned


def test_a_small_lag_on_every_prompt_is_no_noise():
    pruner = Pruner(SearchSettings())
    pruner.observe(0, at(10, 0.5, 0.2, [0.1, 0.9, 0.3, 0.7]), 40)
    comparison = pruner.observe(1, at(10, 0.45, 0.2, [0.06, 0.84, 0.26, 0.64]), 40).comparison
    assert (comparison.rival, comparison.step, comparison.paired) == (0, 10, True)
    assert comparison.error == pytest.approx(0.01 / math.sqrt(3))


def test_a_trainer_that_prints_no_error_is_as_noisy_as_its_training_reward(tmp_path):
    run, draw = RunFolder(tmp_path), random.Random(0)
    for step in range(1, 21):
        run.append_metrics(Signals(step, reward=step / 20 + draw.gauss(0, 0.05)))
    validation = Validation.of(run, Signals(20, score=0.5), SearchSettings())
    assert 0.025 < validation.estimate.error < 0.1
