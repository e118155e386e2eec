"""Our maths against the functions in verl's wheel, on seeded random batches with padding."""

import numpy as np
import pytest
import torch
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos, rollout_corr_helper
from verl.workers.config import ActorConfig as VerlActorConfig

from tests.algorithms.support import advantages as estimate
from tests.algorithms.support import grpo, policy_loss
from trainer.algorithms.advantages.gae import gae
from trainer.algorithms.aggregation import loss_weights
from trainer.algorithms.config import ActorConfig
from trainer.algorithms.controllers import adapt
from trainer.algorithms.importance import truncated_weights
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.losses.clip import value_loss
from trainer.algorithms.statistics import whiten

ROWS, WIDTH = 12, 9
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]


@pytest.fixture(params=range(10))
def mask(request):
    torch.manual_seed(request.param)
    return torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (ROWS, 1))


def noise(scale=1.0):
    return scale * torch.randn(ROWS, WIDTH)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def assert_same_loss(ours, theirs, leaf):
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, leaf)[0], torch.autograd.grad(theirs, leaf)[0])


@pytest.mark.parametrize("estimator", ["k1", "abs", "k2", "k3", "k1+", "abs+", "k2+", "k3+"])
@pytest.mark.parametrize("scale", [0.3, 15.0])
def test_kl_estimators(mask, estimator, scale):
    logprobs, reference = noise(scale).requires_grad_(), noise(scale)
    ours = estimate_kl(logprobs, reference, estimator)
    theirs = core_algos.kl_penalty(logprobs, reference, estimator)
    assert_close(ours, theirs)
    assert_same_loss(ours[mask].sum(), theirs[mask].sum(), logprobs)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (1.0, 0.95), (0.9, 0.5)])
@pytest.mark.parametrize("holes", [False, True])
def test_gae(mask, gamma, lam, holes):
    mask = mask & (noise() < 1) if holes else mask
    rewards, values = noise() * mask, noise()
    advantages, returns = gae(rewards, values, mask, gamma, lam)
    theirs = core_algos.compute_gae_advantage_return(rewards, values, mask.float(), gamma, lam)
    assert_close(whiten(advantages, mask), theirs[0])
    assert_close(returns, theirs[1])


@pytest.mark.parametrize("divide", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_grpo(mask, divide, binary):
    rewards = noise() * mask
    if binary:
        rewards = (rewards > 0).float() * (torch.arange(WIDTH) == 0)
    groups = torch.tensor([0, 0, 1, 1, 1, 3, 3, 3, 3, 3, 4, 4])
    theirs, _ = core_algos.compute_grpo_outcome_advantage(
        rewards, mask.float(), groups.numpy(), norm_adv_by_std_in_grpo=divide
    )
    assert_close(grpo(rewards.sum(1), groups, divide)[:, None] * mask, theirs)


@pytest.mark.parametrize(
    ("algorithm", "their_name", "gamma"),
    [
        ("rloo", "rloo", 1.0),
        ("rloo", "rloo_vectorized", 1.0),
        ("reinforce++", "reinforce_plus_plus", 1.0),
        ("reinforce++", "reinforce_plus_plus", 0.9),
        ("reinforce++-baseline", "reinforce_plus_plus_baseline", 1.0),
    ],
)
def test_estimators_without_a_critic(mask, algorithm, their_name, gamma):
    rewards, groups = noise() * mask, torch.tensor([0, 0, 1, 1, 1, 3, 3, 3, 3, 3, 4, 4])
    theirs, _ = core_algos.get_adv_estimator_fn(their_name)(
        token_level_rewards=rewards,
        response_mask=mask.float(),
        index=groups.numpy(),
        config=AlgoConfig(gamma=gamma),
    )
    assert_close(estimate(algorithm, rewards, mask, groups, gamma=gamma) * mask, theirs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loss", ["clip", "gspo", "cispo"])
@pytest.mark.parametrize(
    ("low", "high", "dual"), [(0.2, 0.2, 3.0), (0.1, 0.28, 1.5), (3e-4, 4e-4, 3.0), (10, 0.2, 3.0)]
)
def test_policy_loss(mask, mode, loss, low, high, dual):
    logprobs, old, advantages = noise(0.7).requires_grad_(), noise(0.7), noise()
    importance = truncated_weights(old, noise(0.7), 2.0)
    config = ActorConfig(loss=loss, clip_low=low, clip_high=high, dual_clip=dual)
    losses, clipped = policy_loss(logprobs, old, advantages, config, mask)
    ours = (losses * importance * loss_weights(mask, mode, WIDTH)).sum()
    their_config = VerlActorConfig(
        strategy="fsdp2",
        rollout_n=1,
        use_dynamic_bsz=True,
        clip_ratio_low=low,
        clip_ratio_high=high,
        clip_ratio_c=dual,
    )
    theirs, metrics = core_algos.get_policy_loss_fn("vanilla" if loss == "clip" else loss)(
        old, logprobs, advantages, mask.float(), mode, their_config, importance
    )
    assert_same_loss(ours, theirs, logprobs)
    assert clipped[mask].float().mean() == pytest.approx(metrics["actor/pg_clipfrac"], abs=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_value_loss(mask, mode):
    values, old, returns = noise().requires_grad_(), noise(), noise()
    ours = (value_loss(values, old, returns, 0.5) * loss_weights(mask, mode, WIDTH)).sum()
    theirs, _ = core_algos.compute_value_loss(values, returns, old, mask.float(), 0.5, mode)
    assert_same_loss(ours, theirs, values)


def test_importance_weights(mask):
    old, behaviour = noise(), noise()
    theirs, _ = rollout_corr_helper.compute_rollout_correction_weights(
        old - behaviour, mask.float(), "token", 2.0
    )
    assert_close(truncated_weights(old, behaviour, 2.0) * mask, theirs)


@pytest.mark.parametrize("responses", [16, 256, 8192])
def test_adaptive_controller(responses):
    theirs = core_algos.AdaptiveKLController(0.001, 0.1, 10000)
    ours = 0.001
    for kl in np.random.default_rng(responses).uniform(0.05, 0.15, 200):
        theirs.update(kl, responses)
        ours = adapt(ours, kl, 0.1, responses, 10000)
        assert ours == pytest.approx(theirs.value, rel=1e-5)
