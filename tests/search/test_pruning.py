import math

import pytest

from autotune.config.search_settings import SearchSettings
from autotune.search.pruning import Pruner, Validation
from trainer.signals import Signals


def pruned(scores, step=10, **settings):
    pruner = Pruner(SearchSettings(**settings))
    return [bool(pruner.observe(n, Validation(step, score), 40)) for n, score in enumerate(scores)]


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
        pruner.observe(0, Validation(step, 0.5), 40)
    assert not pruner.observe(1, Validation(10, 0.6), 40)
    assert not pruner.observe(1, Validation(15, 0.1), 40)
    assert "below the cut-off of 0.5" in pruner.observe(1, Validation(20, 0.1), 40)


@pytest.mark.parametrize("flaw", [{"healthy": False}, {"kl": 0.9}, {"kl": math.nan}])
def test_a_hacked_trial_sets_no_cutoff_and_is_pruned_whatever_its_score(flaw):
    pruner = Pruner(SearchSettings())
    hacked = Validation.of(Signals(10, score=0.99, **flaw), kl_budget=0.5)
    pruner.observe(0, hacked, 40)
    assert pruner.observe(1, Validation(10, 0.2), 40) is None
    assert pruner.observe(2, hacked, 40)


def test_a_leader_that_turns_out_hacked_loses_its_earlier_cutoffs():
    pruner = Pruner(SearchSettings())
    pruner.observe(0, Validation(10, 0.9), 40)
    pruner.observe(0, Validation(30, 0.99, "its policy was not healthy"), 40)
    assert pruner.observe(1, Validation(10, 0.2), 40) is None
