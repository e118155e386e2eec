"""Whole steps on the simulated device: memory, notices, precision and the newer families."""

import shutil
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from autotune.store.run_folder import RunFolder
from autotune.verbs.training import train as guarded_run
from tests.cuda_sim.graph import Graph
from tests.learner.support import make_config, make_learner, train
from tests.models.tiny import NEWER
from trainer.errors import InputError
from trainer.inputs.setup import prepare
from trainer.models.config import GPU_SHARE_VARIABLE, ModelConfig
from trainer.models.policy import Policy
from trainer.rollout.vllm import VllmEngine
from trainer.rollout.vllm_process import Server

GRPO = {"algorithm": "grpo", "model.dtype": "float32", "rollout.engine": "native"}


def messages(learner, rule):
    return [notice.message for notice in learner.take_notices() if notice.rule == rule]


def test_memory_does_not_grow_over_30_steps(card, no_garbage_collection):
    learner, held = make_learner(GRPO | {"rollout.max_response_tokens": 2}), []
    for _ in range(30):
        train(learner, 1)
        held.append(card.allocated)
    assert set(held) == {held[0]}
    assert (card.captures, learner.take_notices()) == (1, [])


def test_under_a_cap_the_run_fits_and_its_batch_recovers(card):
    learner = make_learner(GRPO | {"rollout.max_response_tokens": 2})
    sampler = learner.models.policy.sampler
    train(learner, 1)
    card.capacity = card.allocated  # Another program takes all that is free.
    assert train(learner, 1)[0].allocation_failures > 0
    assert "cache freed" in messages(learner, "out_of_memory")[0]
    assert sampler.rows < 24
    card.reset()
    assert train(learner, 1)[0].allocation_failures == 0
    assert sampler.rows == 24


def test_rows_that_a_failed_allocation_halved_come_back(card, monkeypatch):
    learner = make_learner(GRPO | {"rollout.max_response_tokens": 1})
    with monkeypatch.context() as patch:
        patch.setattr("trainer.rollout.sampler.free_gpu_bytes", lambda _: 2**40)
        card.capacity = card.allocated + 4 * learner.snapshot_bytes
        learner.collect()
    assert "responses at a time" in messages(learner, "out_of_memory")[0]
    card.reset()
    rows = [learner.collect() and learner.models.policy.sampler.rows for _ in range(8)]
    assert rows[0] < 24 == rows[-1]


def test_a_failed_capture_is_reported_once(card, monkeypatch):
    monkeypatch.setattr(Graph, "record", lambda *_: card.wait("this kernel"))
    learner = make_learner(GRPO)
    learner.collect()
    (message,) = messages(learner, "slow_path")
    assert "without CUDA graphs" in message and "this kernel" in message
    learner.collect()
    assert not learner.take_notices()


@pytest.mark.parametrize("family", NEWER)
def test_a_newer_family_takes_a_guarded_step_and_is_told_of_its_path(tiny, family, tmp_path):
    tokenizer = prepare(make_config()).tokenizer
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = shutil.copytree(tiny(family, **sizes), tmp_path / "model")
    tokenizer.save_pretrained(model)
    learner = make_learner(
        {"algorithm": "grpo", "model.path": str(model), "model.dtype": "bfloat16"}
        | {"rollout.max_response_tokens": 2, "actor.lr": 1e-4},
        scorer=lambda prompts, texts: [row % 2 for row in range(len(texts))],
    )
    batch, before = learner.collect(), learner.snapshot(weights_only=True)
    learner.set_knobs(replace(learner.knobs, lr=0.3))
    too_far = learner.update(batch, stop_kl=0.03).update_kl
    learner.restore(before)
    assert 0 < learner.update(batch, stop_kl=0.03).update_kl < 0.03 < too_far
    assert learner.models.policy.sampler.rows == 24
    (message,) = messages(learner, "slow_path")
    assert "no fast path" in message


def test_the_pilot_undoes_a_ruinous_step_from_the_weights_alone(tmp_path):
    settings = {"task": "arithmetic", "algorithm": "grpo", "steps": 4, "actor.lr": 0.1}
    settings |= {"tracking": [], "eval.prompts": 32, "eval.every_steps": 4, "data.batch_size": 8}
    settings |= {"watchdog.guard.max_copy_gb": 1e-9, "rollout.engine": "auto"}
    result = guarded_run(None, settings, out=tmp_path / "run")
    incidents = RunFolder(tmp_path / "run").read_incidents()
    assert result.healthy
    assert "undo" in [incident.action for incident in incidents]
    assert "native engine: vLLM is not installed" in incidents[0].message


def test_a_share_that_vllm_cannot_have_is_refused_at_the_start(card, monkeypatch):
    monkeypatch.setattr("trainer.rollout.engine.find_spec", lambda name: True)
    learner = make_learner(GRPO)
    # The weights and the reference would leave it room, but the optimizer's moments do not.
    monkeypatch.setenv(GPU_SHARE_VARIABLE, "0.5")
    card.capacity = 4 * (card.allocated + learner.snapshot_bytes * 2 // 3)
    with pytest.raises(
        InputError, match=r"gpu_memory_utilization=0.5 gives.*Lower it to under 0.4"
    ):
        make_learner(GRPO | {"rollout.engine": "vllm"})


@pytest.mark.parametrize("share", [1, 0.25])
def test_on_a_shared_card_vllm_neither_measures_free_memory_nor_sleeps(card, monkeypatch, share):
    """vLLM itself is stood in for, and its server runs in this process."""
    vllm, server = Mock(), Server(None)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr("trainer.rollout.vllm.Child", Mock())
    monkeypatch.setattr(VllmEngine, "_call", lambda _, name, *given: getattr(server, name)(*given))
    learner = make_learner(GRPO)
    monkeypatch.setenv(GPU_SHARE_VARIABLE, str(share))
    models = learner.models
    VllmEngine(learner._config, "a/model", models.policy, models.layout).close()
    options = vllm.LLM.call_args.kwargs
    assert options["enable_sleep_mode"] == vllm.LLM().sleep.called == (share == 1)
    cache = options["kv_cache_memory_bytes"]
    assert cache is None if share == 1 else 0 < cache < 0.5 * share * card.capacity


def test_a_model_that_we_saved_keeps_its_precision(tiny, tmp_path):
    stored = Policy(ModelConfig(), tiny("qwen2"))
    assert stored.backbone.placement.dtype == torch.float32
    assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    Policy(ModelConfig(dtype="float32"), tiny("qwen2"))
    assert not torch.backends.cuda.matmul.allow_tf32

    stored.backbone.model.cpu().bfloat16().save_pretrained(tmp_path / "published")
    Policy(ModelConfig(), str(tmp_path / "published")).save(tmp_path / "ours")
    again = Policy(ModelConfig(), str(tmp_path / "ours"))
    assert again.backbone.placement.dtype == torch.bfloat16
