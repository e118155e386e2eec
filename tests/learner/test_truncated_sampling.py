"""top_p, top_k and stop strings change what is sampled, but not what it is measured by."""

import pytest
import torch

from tests.learner.support import make_learner, train


@pytest.mark.parametrize(
    "cut", [{"rollout.top_p": 0.6}, {"rollout.top_k": 2}, {"rollout.stop": "1"}]
)
def test_the_ratio_starts_at_one_and_kl_at_zero(cut):
    values = {"rollout.temperature": 1.5, "actor.clip_low": 1e-3, "actor.clip_high": 1e-3}
    plain, learner = make_learner(values), make_learner(values | cut)
    batch = learner.collect()
    assert learner.responses(batch) != plain.responses(plain.collect())
    assert learner.evaluate("val").responses != plain.evaluate("val").responses
    now_BT = learner.models.logprobs(batch.sequences)
    torch.testing.assert_close(batch.old_logprobs_BT, now_BT, atol=1e-4, rtol=0)
    signals = learner.update(batch)
    assert signals.kl == pytest.approx(0, abs=1e-5)
    assert signals.clip_fraction == 0


@pytest.mark.parametrize("cut", [{"rollout.top_p": 0.5}, {"rollout.top_k": 1}])
def test_kl_is_that_of_the_policy_and_not_of_the_likeliest_tokens(cut):
    wide = {"data.batch_size": 128, "eval.prompts": 1000, "rollout.max_response_tokens": 1}
    plain, learner = make_learner(wide), make_learner(wide | cut)
    train(plain, 6)
    learner.restore(plain.snapshot())
    free = plain.inspect(plain.collect()).kl
    assert free > 0.02
    assert learner.inspect(learner.collect()).kl == pytest.approx(free, rel=0.35)
    assert learner.evaluate("val").kl == pytest.approx(plain.evaluate("val").kl, rel=0.35)
