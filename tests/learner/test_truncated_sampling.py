"""top_p, top_k and stop strings change what is sampled, but not what it is measured by."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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
def test_kl_is_that_of_the_policy_and_not_of_the_likeliest_tokens(cut, tmp_path):
    one_token = {"rollout.max_response_tokens": 1}
    plain, learner = make_learner(one_token), make_learner(one_token | cut)
    plain.save_model(tmp_path / "start")
    train(plain, 6)
    plain.save_model(tmp_path / "trained")
    learner.restore(plain.snapshot())
    batch = learner.collect()
    prompts = [one.prompt for one in learner.responses(batch)]
    ids = AutoTokenizer.from_pretrained(tmp_path / "start")(prompts, return_tensors="pt").input_ids
    start, trained = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(ids).logits[:, -1].log_softmax(-1)
        for name in ("start", "trained")
    )
    true = (trained.exp() * (trained - start)).sum(-1).mean().item()
    assert true > 0.01
    assert learner.inspect(batch).kl == pytest.approx(true, rel=1e-3)
