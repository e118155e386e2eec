"""A real vLLM engine against the trainer. `make test-vllm` builds its environment and runs this."""

import json
from contextlib import closing

import psutil
import pytest
import torch

from autotune.config.loading import load_run_config
from autotune.verbs.evaluating import evaluate
from autotune.verbs.training import train
from tests.learner.support import make_config, make_learner
from tests.models.tiny import disturb, own_distributions, rows_of, save_model
from trainer.build import build_learner
from trainer.errors import WorkerLost
from trainer.inputs.setup import prepare

VLLM = [
    "task=arithmetic",
    "algorithm=grpo",
    "rollout.engine=vllm",
    "eval.prompts=64",
    "tracking=[]",
]
TOLERANCE = 1e-4


def gaps(learner, config):
    """How far the engine's log-probabilities lie from the policy's, and from the reference's."""
    prompts = prepare(config).val
    uniforms = torch.rand(len(prompts), 4, generator=torch.Generator().manual_seed(0))
    sampled = learner.models.sampled(learner.rollouts.sample(prompts, uniforms))
    ours = [learner.models.logprobs(sampled.sequences, reference) for reference in (False, True)]
    return sampled, *(float((sampled.logprobs_BT - one).abs().max()) for one in ours)


def engines():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "trainer.rollout.vllm_process" in child.cmdline()]


@pytest.mark.parametrize(
    "extra",
    [["rollout.temperature=0.8"], ["model.lora_rank=4", "actor.lr=5e-3"]],
    ids=["full", "lora"],
)
def test_logprobs_match_after_an_update_and_after_a_rollback(extra):
    config = load_run_config(None, [*VLLM, *extra])
    with closing(build_learner(config)) as learner:
        for _ in range(2):
            signals = learner.update(learner.collect())
        assert signals.engine_kl < 1e-6
        assert signals.effective_sample_size > 0.999
        earlier, early_gap, early_moved = gaps(learner, config)
        snapshot = learner.snapshot()

        for _ in range(3):
            learner.update(learner.collect())
        later, late_gap, _ = gaps(learner, config)

        learner.restore(snapshot)
        restored, restored_gap, _ = gaps(learner, config)
        print(f"largest gaps: {early_gap:.1e}, {late_gap:.1e}, {restored_gap:.1e}")

        assert max(early_gap, late_gap, restored_gap) < TOLERANCE
        # An engine that kept its old weights would be this far off.
        assert early_moved > 0.1
        assert (later.logprobs_BT - earlier.logprobs_BT).abs().max() > 0.1
        assert torch.equal(restored.sequences.responses_BT, earlier.sequences.responses_BT)

        (engine,) = engines()
        engine.kill()
        with pytest.raises(WorkerLost, match="vLLM failed to wake"):
            learner.collect()
    assert not engines()


def test_a_run_learns_through_vllm(tmp_path):
    result = train(None, [*VLLM, "steps=25", "data.batch_size=8"], out=tmp_path / "run")

    assert result.healthy
    assert result.test_score > result.initial_test_score + 0.2
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    assert max(json.loads(line).get("engine_kl") or 0 for line in lines) < 1e-6
    assert json.loads(lines[-1])["engine_kl"] is not None
    assert not engines()


def test_episodes_go_through_vllm(tmp_path):
    values = ["task=calculator", "rollout.engine=vllm", "steps=12", "data.batch_size=4"]
    result = train(None, [*values, "eval.prompts=32", "tracking=[]"], out=tmp_path / "run")
    rows = list(map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()))
    assert max(row.get("engine_kl") or 0 for row in rows) < 1e-6 and rows[-1]["turns"] > 1.5
    assert result.test_score > result.initial_test_score + 0.3
    assert evaluate(tmp_path / "run").score == pytest.approx(result.test_score, abs=0.1)
    assert not engines()


def test_adapters_that_vllm_cannot_take_are_merged_and_cuts_apply(tmp_path):
    tokenizer = prepare(make_config()).tokenizer
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    sizes |= {"head_dim": 32, "hidden_size": 64, "moe_intermediate_size": 64}
    tokenizer.save_pretrained(save_model(tmp_path, "qwen3-moe", **sizes))
    settings = {"model.path": str(tmp_path), "model.lora_rank": 4, "rollout.engine": "vllm"}
    settings |= {"algorithm": "grpo", "rollout.top_k": 6, "rollout.stop": ("3", "7")}
    with closing(make_learner(settings)) as learner:
        disturb(learner.models.policy.named_parameters().values())
        learner.models.engine.weights_changed()
        sampled, gap, moved = gaps(learner, make_config(settings))

    assert gap < 10 * TOLERANCE and moved > 0.1
    every = own_distributions(learner.models.policy.backbone.model, sampled.sequences, 1.0)
    drawn = sampled.logprobs_BT[sampled.sequences.mask_BT]
    assert (drawn >= every.topk(6).values[:, -1] - 10 * TOLERANCE).all()
    texts = [tokenizer.decode(response) for _, response in rows_of(sampled.sequences)]
    assert any(text.endswith(("3", "7")) for text in texts)
    assert not any("3" in text[:-1] or "7" in text[:-1] for text in texts)
