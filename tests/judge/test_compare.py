import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from autotune.judge.compare import Comparison, compare

scores = st.lists(st.tuples(*[st.integers(-1000, 1000).map(lambda n: n / 8)] * 2), min_size=1)


def test_the_gap_and_its_error_are_those_of_a_paired_test():
    first, second = [0.9, 0.4, 0.7, 1.0, 0.2], [0.5, 0.5, 0.1, 0.6, 0.0]
    found = compare(first, second)
    assert found.gap == pytest.approx(0.3)
    assert found.gap / found.error == pytest.approx(stats.ttest_rel(first, second).statistic)


@pytest.mark.parametrize(("successes", "outcome"), [(1, "same"), (3, "same"), (5, "better")])
def test_rare_successes_count_as_counts(successes, outcome):
    found = compare([1] * successes + [0] * (500 - successes), [0] * 500)
    assert found.lead == pytest.approx(math.sqrt(successes)) and found.outcome() == outcome


def test_a_few_prompts_that_agree_prove_nothing():
    assert compare([1, 1, 1], [0, 0, 0]).outcome() == "same"


def test_a_score_that_is_mostly_missing_is_not_a_tie():
    assert compare([math.nan] * 6 + [1] * 4, [0] * 10).outcome() == "unmeasured"
    assert compare([], []).outcome() == "unmeasured"
    assert compare([math.nan] * 4 + [1] * 6, [0] * 10).outcome() == "better"


def test_two_means_alone_are_compared_by_their_error():
    assert Comparison(-0.3, 0.1).outcome() == "worse"
    assert Comparison(-0.3, 0.1).outcome(sigmas=4) == "same"


@given(scores)
def test_turning_the_sides_round_turns_the_answer_round(pairs):
    first, second = zip(*pairs, strict=True)
    assert compare(first, second).lead == pytest.approx(-compare(second, first).lead)
    assert abs(compare(first, second).lead) <= math.sqrt(len(pairs)) + 1e-6


@pytest.mark.parametrize("chance", [0.01, 0.1, 0.5])
def test_equal_models_seldom_differ(chance):
    rng = random.Random(0)
    draws = [[rng.random() < chance for _ in range(64)] for _ in range(1001)]
    differ = sum(compare(draws[at], draws[at + 1]).outcome() != "same" for at in range(1000))
    assert differ < 65
