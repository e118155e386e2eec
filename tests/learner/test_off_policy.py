"""Responses that the policy did not draw itself: stored ones, and another engine's."""

import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.learner.support import make_config, make_learner, train
from trainer.inputs.setup import prepare
from trainer.learner import LocalLearner
from trainer.models.policy import Policy

REPLAY = {"rollout.engine": "replay", "algorithm": "grpo", "rollout.n": 1}


def replaying(change):
    config = make_config(REPLAY)
    setup = prepare(config)
    prompts = [replace(p, stored=tuple(map(change, p.stored))) for p in setup.train[:6]]
    return LocalLearner(config, replace(setup, train=tuple(prompts)))


def test_without_stored_logprobs_the_reference_stands_in_and_says_so():
    learner = replaying(lambda response: replace(response, logprobs=None))
    first, *_, last = train(learner, 4)
    assert first.effective_sample_size == pytest.approx(1, abs=1e-4)
    assert last.effective_sample_size < 0.99
    assert last.kl > 0
    assert [notice.rule for notice in learner.take_notices()] == ["approximate_weights"]


def test_stored_logprobs_give_truncated_weights():
    learner = replaying(lambda r: replace(r, logprobs=(math.log(0.25),) * len(r.tokens)))
    rollouts = learner.collect()
    expected = (4 * rollouts.old_logprobs_BT.exp()).clamp(max=2) * rollouts.sequences.mask_BT
    torch.testing.assert_close(rollouts.importance_BT, expected)
    assert not learner.take_notices()


def test_stored_scores_are_used_and_missing_ones_are_computed():
    stored = replaying(lambda response: response).collect().rewards_B
    mixed = replaying(lambda r: replace(r, score=None if r.score else -5.0)).collect().rewards_B
    assert 0 < stored.mean() < 1
    assert mixed.tolist() == [1 if score else -5 for score in stored]


class CopyEngine:
    """Samples from its own copy of the policy, so that a missed synchronisation shows."""

    reports_logprobs = True

    def __init__(self, config, model_path, policy, layout):
        self.source, self.copy, self.events = policy, Policy(config.model, model_path), []

    def rehearse(self):
        return None

    def load(self):
        self.events.append("weights")
        self.copy.backbone.load_state_dict(self.source.backbone.state_dict())

    def awake(self, stale):
        return nullcontext(stale and self.load())

    def generate(self, request):
        self.events.append("sample")
        return [replace(turn, entropy=None) for turn in self.copy.sample(request)]

    def close(self):
        self.events.append("close")


@pytest.fixture
def with_engine(monkeypatch):
    monkeypatch.setattr("trainer.rollout.engine.find_spec", lambda name: True)
    monkeypatch.setattr("trainer.rollout.engine.VllmEngine", CopyEngine)
    learner = make_learner({"rollout.engine": "vllm", "actor.lr": 3e-3})
    return learner, learner.models.engine._vllm


def test_an_engine_gets_the_weights_after_each_update_and_each_rollback(with_engine):
    learner, engine = with_engine
    start = learner.snapshot()
    steps = train(learner, 2)
    learner.restore(start)
    steps += [learner.collect().signals, learner.collect().signals]
    learner.close()
    assert max(signals.engine_kl for signals in steps) < 1e-6
    assert engine.events == [*["weights", "sample"] * 3, "sample", "close"]


def test_a_stale_engine_shows_in_the_signals(with_engine):
    learner, engine = with_engine
    train(learner, 1)
    engine.load = lambda: None
    signals = train(learner, 2)[-1]
    assert signals.engine_kl > 1e-3
    assert signals.effective_sample_size < 1
