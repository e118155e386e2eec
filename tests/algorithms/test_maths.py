"""The pure maths, against numbers worked out by hand and against its invariants."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from tests.algorithms.support import advantages, grpo, policy_loss
from trainer.algorithms.advantages.gae import gae
from trainer.algorithms.aggregation import loss_weights
from trainer.algorithms.config import ActorConfig, KLConfig
from trainer.algorithms.controllers import adapt, control
from trainer.algorithms.importance import effective_share, truncated_weights
from trainer.algorithms.kl import estimate_kl, update_kl
from trainer.algorithms.losses.clip import value_loss
from trainer.algorithms.schedules import linear, lr_factor
from trainer.algorithms.shaping import Moments, on_last_token, overlong_penalty
from trainer.algorithms.statistics import explained_variance, whiten

t = torch.tensor
approx = pytest.approx
MODES = {
    "token-mean": 10 / 4,
    "token-sum": 10,
    "seq-mean-token-sum": 10 / 2,
    "seq-mean-token-mean": (2 + 4) / 2,
    "seq-mean-token-sum-norm": 10 / 2 / 5,
}


@pytest.mark.parametrize(
    ("estimator", "value", "slope"),
    [
        ("k1", -0.5, 1),
        ("abs", 0.5, -1),
        ("k2", 0.125, -0.5),
        ("k3", 0.148721, -0.648721),
        ("k1+", -0.5, -0.5),
        ("k3+", 0.148721, -0.5),
    ],
)
def test_kl_estimators(estimator, value, slope):
    logprob = t(-1.5, requires_grad=True)
    estimate = estimate_kl(logprob, t(-1.0), estimator)
    estimate.backward()
    assert (estimate.item(), logprob.grad.item()) == approx((value, slope), abs=1e-5)


def test_sampled_estimates_average_to_the_true_kl():
    p, q = t([0.5, 0.3, 0.2]), t([0.2, 0.2, 0.6])
    true = 0.5 * math.log(2.5) + 0.3 * math.log(1.5) - 0.2 * math.log(3)
    assert p @ estimate_kl(p.log(), q.log(), "k1") == approx(true, abs=1e-6)
    assert p @ estimate_kl(p.log(), q.log(), "k3") == approx(true, abs=1e-6)
    assert p @ update_kl(p.log(), q.log(), t(0.0)) == approx(true, abs=1e-6)


def test_update_kl_shows_a_step_that_k3_would_clamp():
    assert estimate_kl(t(0.0), t(-50.0), "k3") == 10
    assert update_kl(t(0.0), t(-50.0), t(0.0)) == 49


def test_a_rare_success_that_rises_or_a_bad_token_that_falls_is_no_large_step():
    assert update_kl(t([-9.0, 0.0]), t([-1.0, -50.0]), t([1.0, -1.0])).tolist() == [1, 1]


def test_gae():
    mask = t([[True, True, False]])
    found, returns = gae(t([[0, 1.0, 0]]), t([[0.5, 0.25, 9]]), mask, gamma=0.5, lam=0.5)
    # Last: 1 - 0.25. First: (0.5 * 0.25 - 0.5) + 0.25 * 0.75.
    assert found[mask].tolist() == [-0.1875, 0.75]
    assert returns[mask].tolist() == [0.3125, 1.0]


def test_grpo():
    rewards, groups = t([1.0, 0, 0, 5, 5, 2]), t([0, 0, 0, 1, 1, 2])
    assert grpo(rewards, groups, False).tolist() == approx([2 / 3, -1 / 3, -1 / 3, 0, 0, 0])
    third = 3**-0.5
    expected = [2 * third, -third, -third, 0, 0, 0]
    assert grpo(rewards, groups, True).tolist() == approx(expected, abs=1e-5)


def test_responses_without_a_sibling_are_compared_with_each_other():
    assert grpo(t([1.0, 0, 1]), t([0, 1, 2]), False).tolist() == approx([1 / 3, -2 / 3, 1 / 3])


@given(st.floats(-1e4, 1e4, width=32), st.integers(2, 64))
def test_equal_rewards_give_no_advantage(reward, size):
    advantages = grpo(torch.full((size,), reward), torch.zeros(size, dtype=torch.long), True)
    assert not advantages.any()


def test_rloo_leaves_each_response_out_of_its_own_baseline():
    rewards, groups = t([[1.0], [0], [5], [2], [4], [9]]), t([0, 0, 0, 1, 1, 2])
    found = advantages("rloo", rewards, torch.ones(6, 1).bool(), groups)
    assert found[:, 0].tolist() == approx([1 - 2.5, 0 - 3, 5 - 0.5, -2, 2, 0])


def test_reinforce_plus_plus_whitens_discounted_returns_over_all_tokens():
    rewards, mask = t([[0, 4.0], [0, 0]]), t([[True, True], [True, False]])
    # The returns 2, 4 and 0 have mean 2 and spread 2.
    found = advantages("reinforce++", rewards, mask, t([0, 1]), gamma=0.5)
    assert found[mask].tolist() == approx([0, 1, -1])
    # Against their group they are 2, 2 and -2, with mean 2/3 and spread 4/√3.
    found = advantages("reinforce++-baseline", rewards, mask, t([0, 0]))
    assert found[mask].tolist() == approx([3**-0.5, 3**-0.5, -2 * 3**-0.5])


@pytest.mark.parametrize(
    ("loss", "values", "gradients", "clipped"),
    [
        # The responses' geometric means are 1 and 2.
        ("gspo", [-1, -1, -1.2], [-1, -1, 0], [False, False, True]),
        (
            "cispo",
            [-1.2 * math.log(4), 0.8 * math.log(4), -1.2 * math.log(2)],
            [-1.2, -0.8, -1.2],
            [True, True, True],
        ),
    ],
)
def test_losses_that_clip_another_way(loss, values, gradients, clipped):
    logprobs, mask = t([[4, 0.25], [2, 9]]).log().requires_grad_(), t([[1, 1], [1, 0]]).bool()
    zeros, ones = torch.zeros(2, 2), torch.ones(2, 2)
    losses, marks = policy_loss(logprobs, zeros, ones, ActorConfig(loss=loss), mask)
    losses[mask].sum().backward()
    assert losses[mask].tolist() == approx(values)
    assert logprobs.grad[mask].tolist() == approx(gradients)
    assert marks[mask].tolist() == clipped


def test_one_token_whitens_to_zero():
    assert whiten(t([[3.0, 7.0]]), t([[True, False]])).tolist() == [[0, 0]]
    assert explained_variance(t([1.0]), t([2.0])) is None


def test_explained_variance():
    returns = t([0.0, 2.0])
    assert explained_variance(returns + 5, returns) == 1
    assert explained_variance(returns / 2, returns) == approx(0.75, abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [
        (1.25, 2, -2.5, False),
        (1.5, 2, -2.6, True),
        (0.5, 2, -1.0, False),
        (0.5, -2, 1.8, True),
        (2.0, -2, 4.0, False),
        (5.0, -2, 6.0, False),
    ],
)
def test_asymmetric_and_dual_clipping(ratio, advantage, loss, clipped):
    config = ActorConfig(clip_low=0.1, clip_high=0.3, dual_clip=3)
    result = policy_loss(t(ratio).log(), t(0.0), t(float(advantage)), config)
    assert (result[0].item(), result[1].item()) == (approx(loss), clipped)


def test_value_loss_takes_the_worse_of_clipped_and_free():
    losses = value_loss(t([1.0, -1.0]), t([0.0, 0.0]), t([1.0, 1.0]), clip=0.5)
    assert losses.tolist() == [0.125, 2.0]


@pytest.mark.parametrize("mode", MODES)
def test_aggregation(mode):
    losses, mask = t([[1.0, 2, 3], [4, 99, 99]]), t([[1, 1, 1], [1, 0, 0]]).bool()
    assert (losses * loss_weights(mask, mode, 5)).sum() == approx(MODES[mode])


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=6),
    st.integers(1, 4),
    st.sampled_from(list(MODES)),
)
def test_padding_changes_nothing(lengths, extra, mode):
    torch.manual_seed(sum(lengths))
    mask = torch.arange(max(lengths)) < t(lengths)[:, None]
    rewards, values = torch.randn(len(lengths)), torch.randn(mask.shape)

    def outcome(mask, values):
        advantages, returns = gae(on_last_token(rewards, mask), values, mask, 0.9, 0.8)
        return whiten(advantages, mask)[mask], returns[mask], loss_weights(mask, mode, 16)[mask]

    littered = pad(values.masked_fill(~mask, 1e6), (0, extra), value=-1e6)
    torch.testing.assert_close(outcome(pad(mask, (0, extra)), littered), outcome(mask, values))


def test_adaptive_controller():
    assert adapt(0.1, kl=0.11, target=0.1, responses=50, horizon=100) == approx(0.105)
    assert adapt(0.1, kl=9.0, target=0.1, responses=50, horizon=100) == approx(0.11)
    assert adapt(0.1, kl=0.0, target=0.1, responses=50, horizon=100) == approx(0.09)
    assert adapt(0.1, kl=0.0, target=0.1, responses=5000, horizon=100) > 0


def test_controllers():
    def after(controller, kl):
        config = KLConfig(horizon=100, smoothing=0.9)
        return control(controller, 0.1, 0.09, kl=kl, target=0.1, responses=100, config=config)

    assert after("fixed", 0.29) == approx((0.1, 0.11))
    assert after("adaptive", 0.29) == approx((0.12, 0.11))
    assert after("moving_average", 0.29) == approx((0.11, 0.11))
    assert after("adaptive", math.nan) == (0.1, 0.09)


def test_warm_up_then_cosine():
    config = ActorConfig(lr_schedule="cosine", lr_warmup_ratio=0.2, min_lr_ratio=0.1)
    factors = [lr_factor(config, step, 10) for step in (0, 1, 2, 6, 10, 99)]
    assert factors == approx([0.5, 1, 1, 0.55, 0.1, 0.1])
    assert lr_factor(ActorConfig(), 7, 10) == 1


def test_a_linear_schedule_keeps_what_was_steered():
    assert [linear(0.4, 0.4, 0.2, step, 3) for step in range(4)] == approx([0.4, 0.3, 0.2, 0.2])
    assert linear(0.8, 0.4, 0.2, 1, 3) == approx(0.6)
    assert linear(0.01, 0.0, 0.2, 1, 3) == approx(0.11)
    assert linear(0.8, 0.4, None, 1, 3) == 0.8


def test_overlong_penalty():
    assert overlong_penalty(t([1, 6, 7, 10]), 10, 4, 2.0).tolist() == [0, 0, 0.5, 2]


@given(st.lists(st.lists(st.floats(-100, 100, width=32), min_size=1), min_size=1))
def test_running_moments_are_those_of_everything_seen(batches):
    moments = Moments()
    for batch in batches:
        moments = moments.including(t(batch))
    seen = t([reward for batch in batches for reward in batch]).double()
    expected = len(seen), seen.mean().item(), seen.var(correction=0).item()
    assert (moments.count, moments.mean, moments.variance) == approx(expected, abs=1e-6)


def test_importance_weights_are_capped():
    weights = truncated_weights(t([0.1, 0.9]).log(), t([0.2, 0.1]).log(), cap=2)
    assert weights.tolist() == approx([0.5, 2])
    assert effective_share(weights) == approx(2.5**2 / (2 * 4.25))


def test_warm_up_in_steps_takes_the_place_of_the_ratio():
    config = ActorConfig(lr_warmup_steps=2, lr_warmup_ratio=0.5)
    assert [lr_factor(config, step, 100) for step in range(3)] == [0.5, 1, 1]
