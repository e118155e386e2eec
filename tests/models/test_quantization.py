"""QLoRA, on bitsandbytes' CPU back end."""

import gc
import json
import os
import subprocess
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import autotune
from autotune.config.loading import load_run_config
from autotune.verbs.exporting import export
from tests.learner.support import identical, make_learner, tensors, train
from tests.models.test_export import TEXT, logits, published, trained_logits
from tests.models.tiny import base_at, disturb, random_sequences, sample_from
from trainer.errors import InputError
from trainer.export import export_model
from trainer.footprint import estimate
from trainer.models.config import ModelConfig
from trainer.models.policy import Policy

KINDS = ["nf4", "int8"]
WIDE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64}


def policy_of(path, kind, **settings):
    return Policy(ModelConfig(lora_rank=4, quantization=kind, **settings), str(path))


def held_bytes(weights):
    return sum({one.data_ptr(): one.nbytes for one in weights}.values())


@pytest.mark.parametrize(("kind", "most"), [("nf4", 0.31), ("int8", 0.40)])
def test_the_weights_take_less_memory_and_as_much_as_planned(tiny, kind, most):
    def weights(quantization):
        policy = policy_of(tiny("llama", **WIDE), quantization)
        return held_bytes([*policy.backbone.parameters(), *policy.reference.parameters()])

    values = {"model.path": tiny("llama", **WIDE), "model.lora_rank": 4, "model.quantization": kind}
    assert weights(kind) < most * weights(None)
    assert estimate(load_run_config(values), False).weights == pytest.approx(weights(kind), 0.01)


def live_matrices():
    return sum(type(o) is torch.Tensor and o.numel() >= 256 * 768 for o in gc.get_objects())


@pytest.mark.parametrize("fast_path", [True, False])
def test_neither_sampling_nor_the_backward_pass_keeps_whole_weights(tiny, fast_path):
    policy = policy_of(tiny("llama", **WIDE), "nf4", fast_path=fast_path)
    sizes, before = [], live_matrices()
    sample_from(policy, [(3, 4)], torch.full((1, 3), 0.5), temperature=1.0)
    assert live_matrices() == before
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: sizes.append(one.numel()) or one, lambda one: one
    ):
        policy.hidden(TEXT)
    assert 0 < max(sizes) < 256 * 128


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["qwen2-tied", "gpt2-tied", "qwen3-moe", "mistral3"])
def test_sampling_gradients_and_the_merged_export_agree(tmp_path, name, kind):
    base = base_at(tmp_path / "base", name)
    policy = policy_of(base, kind)
    assert bool(policy.backbone.trunk) == (name != "qwen3-moe")
    disturb(policy.named_parameters().values())
    uniforms_BT = torch.rand(2, 5, generator=torch.Generator().manual_seed(0))
    sampled = sample_from(policy, [(3, 4, 5), (9,)], uniforms_BT, temperature=1.0)
    assert_close(sampled.logprobs_BT, policy.logprobs(sampled.sequences, 1.0), rtol=0, atol=1e-4)

    policy.save(tmp_path / "saved")
    export_model(tmp_path / "saved", base, tmp_path / "out")
    assert_close(logits(published(tmp_path / "out")), trained_logits(policy), rtol=0, atol=1e-4)
    unrounded = Policy(ModelConfig(adapter=str(tmp_path / "saved")), str(base))
    assert (trained_logits(unrounded) - trained_logits(policy)).abs().max() > 1e-3

    if kind == "int8" and name != "qwen3-moe":  # Rounding may send a token to another expert.
        for one in (policy, unrounded):
            one.hidden(TEXT)[:, 0].sum().backward()
        ours, theirs = (
            torch.cat([w.grad.flatten() for w in one.named_parameters().values()])
            for one in (policy, unrounded)
        )
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_nf4_is_what_transformers_loads_whatever_our_precision(tiny):
    path = tiny("llama", **WIDE)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(
        path, quantization_config=settings, dtype=torch.bfloat16, device_map="cpu"
    )
    weight = theirs.model.layers[1].mlp.down_proj.weight
    sequences = random_sequences([(3, [4])])
    for dtype in ("float32", "bfloat16"):
        policy = policy_of(path, "nf4", dtype=dtype)
        ours = policy.reference.layers[1].mlp.down_proj.weight
        assert ours.bfloat16().equal(dequantize_4bit(weight.data, weight.quant_state))
        sample_from(policy, sequences.prompts, torch.full((1, 3), 0.5), temperature=1.0)
        policy.hidden(sequences).sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_the_reward_rises_and_the_export_is_the_policy(tmp_path, kind):
    values = {"task": "arithmetic", "steps": 16, "tracking": [], "actor.lr": 3e-3}
    values |= {"model.lora_rank": 8, "model.quantization": kind}
    result = autotune.train(values, out=tmp_path / "run")
    print(kind, result.initial_test_score, result.test_score)
    assert result.learned and result.test_score > result.initial_test_score
    export(tmp_path / "run", "model", tmp_path / "out")  # It checks the log-probabilities.
    assert f"rounded to `{kind}`" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(InputError, match=r"cannot change: model\.quantization"):
        more = {"steps": 20, "model.quantization": None}
        autotune.train(None, more, out=tmp_path / "more", start_from=tmp_path / "run")


def test_with_a_critic_on_the_same_weights_two_and_two_steps_equal_four(tmp_path):
    values = {"model.lora_rank": 4, "model.quantization": "nf4", "critic.shared": False}
    whole, resumed = make_learner(values), make_learner(values)
    train(whole, 2)
    whole.save(tmp_path)
    resumed.load(tmp_path)
    assert train(whole, 2) == train(resumed, 2)
    assert identical(tensors(whole), tensors(resumed)) and whole.reference_intact()
    policy, critic = (
        {w.data_ptr() for w in one.backbone.parameters() if w.dtype == torch.uint8}
        for one in (whole.models.policy, whole.models.critic)
    )
    assert policy and critic == policy


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model.lora_rank": 0}, "needs `model.lora_rank`"),
        ({"workers": 2, "strategy": "fsdp2"}, "cannot shard"),
        ({"rollout.engine": "vllm"}, "vLLM would sample without"),
        ({}, r"pip install '\.\[quantization\]'"),
    ],
)
def test_what_cannot_serve_it_is_refused(tmp_path, monkeypatch, values, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    config = {"task": "arithmetic", "model.lora_rank": 4, "model.quantization": "nf4"}
    with pytest.raises(InputError, match=message):
        autotune.train(config, values, out=tmp_path / "run")


def test_a_model_that_is_stored_quantized_is_refused(tmp_path):
    file = base_at(tmp_path, "llama") / "config.json"
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    with pytest.raises(InputError, match="name its original"):
        policy_of(tmp_path, "nf4")


def test_importing_bitsandbytes_contacts_nobody():
    code = """
import socket, sys
from autotune.process.telemetry import switch_off_telemetry
switch_off_telemetry()
asked = []
socket.getaddrinfo = lambda host, *_, **__: asked.append(host) or []
import bitsandbytes
sys.exit(str(asked) if asked else 0)
"""
    environment = {key: value for key, value in os.environ.items() if key != "LOCAL_KERNELS"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (done.returncode, b"kernels" in done.stderr) == (0, False), done.stderr
