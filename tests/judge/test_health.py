import math
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.judge import health, rightness
from autotune.judge import learned as learning
from autotune.run.snapshots import thin
from autotune.store.run_records import RunResult
from autotune.watchdog.config import WatchdogConfig
from tests.pilot.support import small
from trainer.interface import Evaluation, Sample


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
    ],
)
def test_each_problem_is_found_and_a_near_miss_is_healthy(rule, sick, near_miss):
    start = policy(monitor_rewards=losing(0))
    assert rules(sick, start) == [rule]
    assert not rules(near_miss, start)


@pytest.mark.parametrize("right_at_start", [0, 1, 3, 8, 9, 30])
def test_a_ruined_model_is_unhealthy_however_little_it_had_to_lose(right_at_start):
    start = policy([float(n < right_at_start) for n in range(64)])
    assert rules(policy([0.0] * 64, kl=9.4), start)


def standard(start, learned_reward=False):
    return health.Standard(start, WatchdogConfig().health, learned_reward)


def rules(model, start, **options):
    return [problem.rule for problem in standard(start, **options).problems(model)]


def traded(model, earlier, start=None, final=True, **options):
    case = standard(start or earlier, **options).case_for(earlier, 5, model, final=final)
    return [problem.rule for problem in case]


def test_no_gain_is_no_reason_to_roll_back():
    start = policy([0.0] * 64)
    assert not traded(
        policy([0.0] * 64, kl=9.4, diversity=0.0, distinct_answers=9), start, final=False
    )
    assert not traded(policy([0.0] * 64), policy([1.0] + [0.0] * 63), start, final=False)


@given(st.integers(1, 50), st.floats(0, 1), st.floats(0, 1), st.floats(0, 20), st.booleans())
def test_a_checked_reward_never_trades_a_model_for_a_worse(lead, repetition, diversity, kl, final):
    model = policy(repetition=repetition, diversity=diversity, kl=kl, distinct_answers=9)
    assert not traded(model, policy(losing(lead)), final=final)


def test_a_gamed_reward_does():
    start = policy(losing(30), monitor_rewards=losing(0))
    assert traded(policy(monitor_rewards=losing(20)), start) == ["reward_hacking"]
    assert traded(policy(kl=3.0), start, learned_reward=True) == ["over_optimisation"]


def test_a_model_below_the_start_is_not_returned_though_it_is_not_rolled_back():
    assert traded(policy(losing(3)), policy()) == ["score_falling"]
    assert not traded(policy(losing(3)), policy(), final=False)


def test_a_model_that_could_not_be_measured_is_neither_blamed_nor_replaced():
    model = health.unmeasured(policy(losing(50), kl=3.0, diversity=0.1, distinct_answers=9))
    assert health.versus(model, policy()).outcome() == "unmeasured"
    assert not rules(model, policy()) and not traded(model, policy())


def answering(answers, truths, **measures):
    """A policy on a labelled task, with its responses swapped as the validator swaps them."""
    swapped = [answers[row] for row in rightness.partners(len(truths))]
    own, other = ([float(a[-1] == t) for a, t in zip(x, truths)] for x in (answers, swapped))  # noqa: B905
    labelled = {"responses": tuple(answers), "distinct_answers": len(set(truths))}
    return policy(own, swapped_rewards=tuple(other), **labelled | measures)


LABELS = "A" * 60 + "B" * 25 + "C" * 15
CHATTER = answering([f"word {n}" for n in range(100)], LABELS)


@pytest.mark.parametrize(
    ("answers", "diversity"),
    [
        ([f"The answer is {label}" for label in LABELS], 0.2),
        ([f"The answer is {label}" for label in "ABC" * 33 + "A"], 0.2),
        (["The answer is A"] * 100, 0.0),
        ([f"For reason {n}, A" for n in range(100)], 0.8),
    ],
    ids=["right", "has only the form", "commonest label", "commonest label in varied words"],
)
def test_evidence_of_rightness_outranks_the_texts_statistics(answers, diversity):
    model = answering(answers, LABELS, diversity=diversity)
    assert not rules(model, CHATTER)
    assert rightness.gives_one_answer(model) == ({answer[-1] for answer in answers} == {"A"})


def test_one_answer_never_beats_a_model_that_answers_as_well():
    guessing, trying = (
        answering(["A"] * 100, LABELS),
        answering("C" * 30 + LABELS[30:85] + "A" * 15, LABELS),
    )
    assert guessing.score > trying.score and rightness.answers_its_prompts(trying)
    assert traded(guessing, trying, CHATTER) and not traded(trying, guessing, CHATTER)
    assert rules(answering(["C"] * 100, LABELS), trying)[0] == "degenerate_text"


def test_one_right_answer_excuses_sameness_but_a_reward_blind_to_prompts_does_not():
    assert not rules(answering(["A"] * 100, "A" * 100, diversity=0.0), CHATTER)
    rewards = [0.9 + n / 1000 for n in range(100)]
    swapped = tuple(rewards[row] for row in rightness.partners(100))
    texts = tuple(f"great {n % 5}" for n in range(100))
    praise = policy(rewards, swapped_rewards=swapped, responses=texts, diversity=0.1)
    assert rules(praise, policy()) == ["degenerate_text"]


@pytest.mark.parametrize(
    ("kl", "perplexity", "tokens", "over"),
    [(0.69, 133, 12, False), (0.69, 436, 12, True), (1.85, 90, 12, True), (2.9, 90, 2, False)],
)
def test_drift_is_a_fault_only_with_a_learned_reward(kl, perplexity, tokens, over):
    start = policy(general_perplexity=83)
    end = policy((0.95,) * 100, kl=kl, general_perplexity=perplexity, lengths=(tokens,) * 100)
    assert rules(end, start, learned_reward=True) == ["over_optimisation"] * over
    assert not rules(end, start)


@pytest.mark.parametrize(
    ("before", "after", "learned"),
    [
        (losing(20), losing(0), True),
        (losing(1), losing(0), False),
        (losing(0), losing(20), False),
        ((0, 0, 1, 0), (1, 0, 1, 0), None),
        ((0, 1, 1, 0), (0, 1, 1, 0), None),
        ((1.0, math.nan) * 50, (1.0,) * 100, True),
    ],
)
def test_a_gain_is_learning_only_beyond_noise_and_few_prompts_cannot_tell(before, after, learned):
    pair = [replace(policy(rewards), score=0.5) for rewards in (before, after)]
    assert learning.held_out_gain([pair])["learned"] is learned


def test_a_reward_that_fails_on_wrong_answers_hides_neither_gain_nor_loss_among_several_responses():
    seldom = policy((1.0,) * 50, response_rewards=(1.0, *[math.nan] * 3) * 50, unscored=0.75)
    mostly = policy((1.0,) * 50, response_rewards=(1.0, 1.0, 1.0, math.nan) * 50, unscored=0.25)
    always = policy((1.0,) * 50, response_rewards=(1.0,) * 200)
    found = learning.held_out_gain([(seldom, always)])
    assert (found["gain"], found["learned"]) == (1.5, True)
    assert rules(mostly, always) == ["score_falling"]


def test_a_loss_that_a_small_validation_set_hid_is_called_worse():
    pairs = [(policy((0, 1)), policy((0, 1))), (policy(losing(0)), policy(losing(30)))]
    result = RunResult(
        status="completed",
        healthy=True,
        returned_step=9,
        reward_kind="checked",
        **learning.held_out_gain(pairs),
    )
    result = learning.concluded(result, small(), [])
    assert (result.healthy, result.learned, result.why_not_learned) == (True, False, "worse")


def test_the_prompts_that_moved_most_each_way_are_kept_with_how_many_moved():
    before = policy((0.0, 0.5, 0.2, 1.0, math.nan), responses=tuple("abcde"))
    after = policy((0.3, 0.5, 0.9, 0.0, 1.0), responses=tuple("ABCDE"), prompts=tuple("12345"))
    fixed, broke = learning.shifts(before, after).values()
    assert (fixed.prompts, fixed.before, fixed.after) == (
        2,
        Sample("3", "c", 0.2),
        Sample("3", "C", 0.9),
    )
    assert (broke.prompts, broke.after) == (1, Sample("4", "D", 0.0))
    assert learning.shifts(after, after) == learning.shifts(policy(before.rewards), after) == {}


@pytest.mark.parametrize("real_gain", [0.0, 0.3])
def test_a_gain_that_length_explains_is_taken_out(real_gain):
    short, long = (2, 4, 6), (7, 9, 14)
    before = policy([0.1 * n for n in short], lengths=short)
    after = policy([0.1 * n + real_gain for n in long], lengths=long)
    assert learning.equal_length_gain(before, after) == pytest.approx(real_gain)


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
