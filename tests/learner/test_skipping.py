"""Groups without signal are skipped, at no cost to the gradient or the signals."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.learner.support import gradient, make_learner, relative_gap, train
from trainer.models.policy import Policy
from trainer.step import training_step
from trainer.step.batch import thinned

BARE = {"algorithm": "grpo", "actor.betas": (0, 0.9), "actor.max_grad_norm": 1e9}
BARE |= {"kl.placement": "loss"}
WHOLE = {"advantage.skip_equal_groups": False}
GROUPS = st.lists(st.lists(st.sampled_from([0.0, 1.0, torch.nan]), min_size=1, max_size=3))


def first_prompt_only(prompts, texts):
    return [float(row == 0) for row in range(len(prompts))]


@given(GROUPS.filter(bool))
def test_every_group_counts_once_on_average_and_one_with_signal_always(groups):
    groups_B = torch.tensor([at for at, own in enumerate(groups) for _ in own])
    returns_B = torch.tensor([one for own in groups for one in own])
    counts_DB = torch.stack([thinned(returns_B, groups_B, draw) for draw in range(840)])
    assert (counts_DB.sum(0) == 840).all()
    needed_G = torch.tensor([len(own) == 1 or any(a != own[0] for a in own) for own in groups])
    assert (counts_DB[:, needed_G[groups_B]] == 1).all()


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"algorithm": "rloo", "actor.loss_aggregation": "seq-mean-token-mean"},
        {"actor.loss": "gspo", "actor.mini_batch_size": 6},
    ],
)
def test_the_policy_gradient_is_the_same_from_a_third_of_the_work(values, monkeypatch):
    read, hidden = [], Policy.hidden
    monkeypatch.setattr(Policy, "hidden", lambda *a: read.append({*a[1].prompts}) or hidden(*a))
    found = []
    for own in ({}, WHOLE):
        learner = make_learner(BARE | {"kl.coef": 0} | values | own, first_prompt_only)
        read.clear()
        train(learner, 1)
        found.append((gradient(learner), len(set().union(*read))))
    (ours, prompts), (whole, every) = found
    assert relative_gap(ours, whole) < 1e-5
    assert (prompts, every) == (2, 6)


def test_the_kl_and_entropy_terms_are_right_on_average(monkeypatch):
    values = BARE | {"kl.coef": 1.0, "actor.entropy_coef": 0.3, "actor.lr": 3e-3}
    learner = make_learner(values, first_prompt_only)
    train(learner, 2)
    moved = learner.snapshot()

    def step(counts):
        monkeypatch.setattr(training_step, "thinned", counts)
        learner.restore(moved)
        batch = learner.collect()
        return learner.update(batch), gradient(learner), batch.sequences.prompts

    monkeypatch.setattr(training_step, "next_batch", lambda at, *_: (range(6), replace(at)))
    signals, whole, prompts = step(lambda returns_B, *_: torch.ones(len(returns_B)).long())
    turns = [step(lambda r, g, _, draw=draw: thinned(r, g, draw)) for draw in range(5)]
    assert {own[2] for own in turns} == {prompts}
    assert relative_gap(turns[0][1], whole) > 0.01
    assert relative_gap(sum(own[1] for own in turns) / 5, whole) < 1e-4
    assert fmean(own[0].kl for own in turns) == pytest.approx(signals.kl, rel=0.3)
    assert {(own[0].entropy, own[0].reward) for own in turns} == {(signals.entropy, signals.reward)}


@pytest.mark.parametrize(
    "values", [{"algorithm": "ppo"}, {"algorithm": "reinforce++"}, {"kl.placement": "reward"}]
)
def test_nothing_is_skipped_where_equal_rewards_still_teach(values):
    assert make_learner(BARE | values, first_prompt_only).collect().counts_B.eq(1).all()


def test_a_penalty_for_not_ending_is_a_signal():
    values = BARE | {"reward.missing_eos_penalty": 1, "rollout.temperature": 3}
    batch = make_learner(values, lambda prompts, _: [0.0] * len(prompts)).collect()
    ended_GN = batch.ended_B.view(6, 4)
    mixed_G = ended_GN.any(1) & ~ended_GN.all(1)
    assert mixed_G.any() and batch.counts_B.view(6, 4)[mixed_G].eq(1).all()
