"""Rewards that fail, weights that are not finite, and allocations that fail."""

import math
from dataclasses import replace

import pytest
import torch

from tests.learner.support import gradient, identical, make_learner, relative_gap, tensors, train

ALGORITHMS = ["ppo", "grpo"]


def failing_every_third(prompts, texts):
    return [math.nan if row % 3 == 0 else float(row % 2) for row in range(len(texts))]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_failed_reward_is_reported_and_its_response_left_out(algorithm):
    learner = make_learner({"algorithm": algorithm}, failing_every_third)
    rollouts, start = learner.collect(), learner.snapshot()
    signals = learner.update(rollouts)
    with_failures = tensors(learner)
    learner.restore(start)
    learner.update(rollouts.select([row for row in range(24) if row % 3]))

    assert identical(with_failures, tensors(learner))
    assert (signals.invalid_rewards, signals.reward) == pytest.approx((1 / 3, 0.5))
    assert signals.grad_norm > 0
    (notice,) = learner.take_notices()
    assert notice.rule == "invalid_reward"
    assert "8 of 24" in notice.message
    assert "returned nan" in notice.message
    assert not learner.take_notices()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e300])
def test_a_batch_without_one_usable_reward_changes_nothing(value):
    learner = make_learner({"reward.normalize": True}, lambda _, texts: [value] * len(texts))
    start = tensors(learner)
    (signals,) = train(learner, 1, measure_kl=True)
    assert (signals.invalid_rewards, signals.reward, signals.grad_norm) == (1, None, None)
    assert identical(tensors(learner), start)


def test_evaluation_counts_a_failed_reward_as_a_penalty():
    evaluation = make_learner(scorer=failing_every_third).evaluate("val")
    assert evaluation.score == pytest.approx((11 * 1 + 10 * 0 + 11 * -1) / 32)
    assert math.isnan(evaluation.rewards[0])
    assert evaluation.samples[0].reward is None


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_weights_that_are_not_finite_give_nan_signals_until_restored(algorithm):
    learner = make_learner({"algorithm": algorithm, "kl.controller": "adaptive"})
    start, first = learner.snapshot(), learner.evaluate("val")
    with torch.no_grad():
        for weight in learner.models.policy.named_parameters().values():
            weight.fill_(math.nan)

    (signals,) = train(learner, 1, measure_kl=True)

    assert all(map(math.isnan, (signals.kl, signals.entropy, signals.grad_norm, signals.update_kl)))
    assert learner.knobs == start.progress.knobs
    assert not learner.evaluate("val").finite
    learner.restore(start)
    assert learner.evaluate("val") == first
    assert math.isfinite(train(learner, 1)[0].grad_norm)


def test_a_diverged_critic_does_not_reach_the_policy_and_grpo_can_take_over():
    learner = make_learner({"rollout.n": 1, "data.batch_size": 24})
    with torch.no_grad():
        learner.models.critic.head.weight.fill_(math.inf)
    start = tensors(learner, "policy")

    (signals,) = train(learner, 1)

    assert all(map(math.isnan, (signals.value_loss, signals.grad_norm, signals.critic_grad_norm)))
    assert identical(tensors(learner, "policy"), start)
    learner.set_knobs(replace(learner.knobs, algorithm="grpo"))
    (signals,) = train(learner, 1)
    assert signals.grad_norm > 0
    assert signals.value_loss is None


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def fail_when(learner, method, too_large):
    """Make a real allocation fail inside one of the policy's methods."""
    policy = learner.models.policy
    owner = policy.head if method.startswith("head.") else policy
    original = getattr(owner, method := method.removeprefix("head."))

    def limited(*arguments, **options):
        result = original(*arguments, **options)
        if too_large(policy, arguments[0]):
            exhaust_memory()
        return result

    setattr(owner, method, limited)


@pytest.mark.parametrize(
    ("method", "too_large"),
    [
        ("sample", lambda policy, _: policy.sampler.rows > 7),
        ("logprobs", lambda policy, _: policy.max_tokens > 40),
        ("head.loss", lambda _, hidden: len(hidden) > 12),
    ],
)
def test_a_failed_allocation_is_retried_in_smaller_pieces_with_the_same_result(method, too_large):
    roomy, tight = make_learner(), make_learner()
    fail_when(tight, method, too_large)

    (expected,), (signals,) = train(roomy, 1), train(tight, 1)

    assert signals.allocation_failures >= 2
    assert signals.reward == expected.reward
    for owner in ("policy", "critic"):
        assert relative_gap(gradient(tight, owner), gradient(roomy, owner)) < 1e-4
    notices = tight.take_notices()
    assert [notice.rule for notice in notices] == ["out_of_memory"] * signals.allocation_failures
    assert train(tight, 1)[0].allocation_failures == 0


def test_micro_batches_grow_back_and_a_lasting_shortage_is_probed_ever_less_often():
    learner, short = make_learner({"algorithm": "grpo", "model.max_tokens": 64}), [True]
    fail_when(learner, "logprobs", lambda policy, _: short[0] and policy.max_tokens > 40)
    failed = [step for step, s in enumerate(train(learner, 14)) if s.allocation_failures]
    assert failed == [0, 4, 12]
    short[0] = False
    train(learner, 16)
    assert learner.models.policy.max_tokens == 64


def test_when_nothing_fits_every_remedy_is_tried_and_the_error_says_what_to_change():
    learner = make_learner()
    fail_when(learner, "head.loss", lambda *_: True)
    start = tensors(learner)
    with pytest.raises(MemoryError, match="max_response_tokens"):
        train(learner, 1)
    assert any("gradient checkpointing" in notice.message for notice in learner.take_notices())
    assert identical(tensors(learner), start)


def test_other_errors_are_not_retried():
    learner = make_learner()
    fail_when(learner, "head.loss", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        train(learner, 1)
    assert not learner.take_notices()
