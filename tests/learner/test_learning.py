"""Each way of training raises the held-out score."""

from dataclasses import replace

import pytest

from tests.learner.support import make_learner, train

WAYS = {
    "ppo": {},
    "ppo with a shared head": {"critic.shared": True},
    "grpo": {"algorithm": "grpo", "kl.placement": "loss"},
    "lora": {"algorithm": "grpo", "kl.placement": "loss", "model.lora_rank": 8, "actor.lr": 3e-3},
    "replay": {"algorithm": "grpo", "kl.placement": "loss", "rollout.engine": "replay"},
}


def gain(learner):
    before = learner.evaluate("test").score
    train(learner, learner.total_steps)
    return learner.evaluate("test").score - before


@pytest.mark.parametrize("way", WAYS)
def test_the_score_rises(way):
    assert gain(make_learner(WAYS[way], small=False)) > 0.15


def test_the_fallback_to_grpo_learns_with_one_response_to_a_prompt():
    learner = make_learner({"rollout.n": 1, "data.batch_size": 64}, small=False)
    learner.set_knobs(replace(learner.knobs, algorithm="grpo"))
    assert gain(learner) > 0.15
