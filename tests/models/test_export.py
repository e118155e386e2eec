"""What is exported is what was trained. `make test-families` takes all the families."""

import json
import os
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import autotune
from autotune.verbs.exporting import export
from tests.models.tiny import (
    FAST,
    MULTIMODAL,
    NEWER,
    OTHERS,
    PLAIN,
    base_at,
    disturb,
    own_measures,
    random_sequences,
    sample_from,
)
from trainer import export as exporting
from trainer.errors import InputError
from trainer.learner import LocalLearner
from trainer.models.config import ModelConfig
from trainer.models.loading import read_model
from trainer.models.policy import Policy
from trainer.sequences import from_tokens
from trainer.tasks.tiny_llama import byte_tokenizer

EVERY_FAMILY = FAST | PLAIN | NEWER | OTHERS | MULTIMODAL
ONE_OF_A_KIND = ["gpt2-tied", "qwen3-moe", "mistral3"]
TOKENS = (40, 9, 71, 23, 112, 65, 18, 90)
TEXT = from_tokens([TOKENS[:1]], [(*TOKENS[1:], 0)])
RUN = {"task": "arithmetic", "algorithm": "grpo", "steps": 1, "actor.lr": 1e-2, "tracking": []}
RUN |= {"data.batch_size": 2, "rollout.n": 4, "actor.mini_batch_size": None, "eval.prompts": 4}
RUN |= {"watchdog.mode": "off"}


def published(folder):
    """By the class that its config.json names, with no weight missing or left over."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


@torch.no_grad()
def trained_logits(policy):
    return policy.head.logits(policy.hidden(TEXT))


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    path = tmp_path_factory.mktemp("reward") / "reward.py"
    path.write_text("def compute_score(solution_str):\n    return sum(solution_str.encode()) % 7\n")
    return str(path)


@pytest.fixture
def train(tmp_path, monkeypatch, reward):
    """Trains into `tmp_path/run`, and gives the logits by the path that it trained with."""
    seen, save = [], LocalLearner.save_model

    def save_and_look(learner, folder):
        seen.append(trained_logits(learner.models.policy))
        save(learner, folder)

    def run(base, **settings):
        monkeypatch.chdir(base.parent)  # An exported adapter looks for a local base here.
        model = {f"model.{key}": value for key, value in settings.items()}
        config = RUN | model | {"model.path": str(base), "reward.function": reward}
        assert autotune.train(config, out=tmp_path / "run").status == "completed"
        return seen[-1]

    monkeypatch.setattr(LocalLearner, "save_model", save_and_look)
    return run


def check_export(run, base, trained, rank):
    out = run.with_name("out")
    export(run, "model", out)
    assert (trained - logits(published(base))).abs().max() > 0.01
    models = [published(out)]
    assert type(models[0]) is type(published(base))
    if rank:
        models.append(PeftModel.from_pretrained(published(base), out / "adapter"))
    if type(models[0].config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        models += [AutoModelForCausalLM.from_pretrained(one) for one in (out, *out.glob("adapter"))]
        if rank:
            text_only = AutoModelForCausalLM.from_pretrained(base)
            models.append(PeftModel.from_pretrained(text_only, out / "adapter"))
    for model in models:
        assert_close(logits(model), trained, rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(out).encode("1+2") == byte_tokenizer().encode("1+2")
    return out


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", EVERY_FAMILY if os.environ.get("EVERY_FAMILY") else ONE_OF_A_KIND)
def test_every_family_loads_in_plain_transformers_as_it_was_trained(tmp_path, train, name, rank):
    base = base_at(tmp_path / "base", name)
    trained = train(base, lora_rank=rank)
    out = check_export(tmp_path / "run", base, trained, rank)
    # The two ways to go on: `model.adapter`, and `--from` a model.
    adapter = str(out / "adapter") if rank else None
    policy = Policy(ModelConfig(adapter=adapter, lora_rank=rank), str(base if rank else out))
    assert_close(trained_logits(policy), trained, rtol=0, atol=1e-4)
    assert_close(policy.read(tmp_path / "run" / "model"), policy.named_parameters())


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
@pytest.mark.parametrize("name", ["qwen2-tied", "gemma3-vision"])
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one(
    tmp_path, train, name, targets
):
    base = base_at(tmp_path / "base", name)
    check_export(tmp_path / "run", base, train(base, lora_rank=4, target_modules=targets), 4)


@pytest.mark.parametrize("rank", [0, 4])
def test_generation_settings_are_kept_and_it_stops_where_it_did_in_training(tmp_path, train, rank):
    base = base_at(tmp_path / "base", "qwen3.5")
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": 7}  # with no `do_sample`
    (base / "generation_config.json").write_text(json.dumps(settings))
    (base / "preprocessor_config.json").write_text("{}")
    out = check_export(tmp_path / "run", base, train(base, lora_rank=rank), rank)
    generation = published(out).generation_config
    assert (generation.temperature, generation.top_p) == (0.6, 0.9) and not generation.do_sample
    assert generation.eos_token_id == [7, byte_tokenizer().eos_token_id]
    assert (out / "preprocessor_config.json").exists()


def test_a_model_that_cannot_be_saved_is_refused_before_it_trains(tmp_path, train, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("an odd config")

    base = base_at(tmp_path / "base", "llama")
    monkeypatch.setattr(transformers.LlamaConfig, "save_pretrained", refuse)
    with pytest.raises(InputError, match="but not saved: an odd config"):
        train(base)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def nudge(base):
    """As little as a step of fine-tuning, and far less than bfloat16 moves log-probabilities."""
    model = read_model(str(base), "causal")
    for weight in model.parameters():
        weight.data += 1e-5
    model.save_pretrained(base)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", ["model", "checkpoint"])
def test_an_adapter_is_not_merged_into_another_base(tmp_path, train, dtype, part):
    base = base_at(tmp_path / "base", "llama")
    train(base, lora_rank=4, dtype=dtype)
    if part == "checkpoint":
        shutil.rmtree(tmp_path / "run" / "model")
    read_model(str(base), "causal").save_pretrained(base, max_shard_size="20KB")
    (base / "model.safetensors").unlink(missing_ok=True)
    export(tmp_path / "run", "model", tmp_path / "resharded")
    nudge(base)
    with pytest.raises(InputError, match="not the model that the run started from"):
        export(tmp_path / "run", "model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_whole_model_is_exported_without_its_base(tmp_path, train):
    trained = train(base_at(tmp_path / "base", "llama"), dtype="bfloat16")
    shutil.rmtree(tmp_path / "base")
    export(tmp_path / "run", "model", tmp_path / "out")
    assert_close(logits(published(tmp_path / "out")), trained, rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("rank", "file", "changed"),
    [(0, "config.json", {"hidden_act": "relu"}), (4, "adapter_config.json", {"lora_alpha": 4})],
)
def test_a_model_that_loads_as_another_is_refused(tmp_path, rank, file, changed):
    base, path = base_at(tmp_path / "base", "llama"), tmp_path / "saved" / file
    policy = Policy(ModelConfig(lora_rank=rank), str(base))
    disturb(policy.named_parameters().values())
    policy.save(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | changed))
    with pytest.raises(InputError, match="does not load as the model that was trained"):
        exporting.export_model(path.parent, base, tmp_path / "out")


def test_a_merge_that_goes_wrong_is_refused(tmp_path, train, monkeypatch):
    train(base_at(tmp_path / "base", "qwen2-tied"), lora_rank=4, target_modules=["lm_head"])
    monkeypatch.setattr(exporting, "merged", lambda model: model.merge_and_unload())
    with pytest.raises(InputError, match="does not load as the model that was trained"):
        export(tmp_path / "run", "model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_vision_tower_does_not_learn(tiny, rank):
    names = Policy(ModelConfig(lora_rank=rank), tiny("mistral3")).named_parameters()
    assert names and all("language_model" in name or "lm_head" in name for name in names)


def test_an_adapter_of_the_text_only_class_can_be_trained_on(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny("qwen3.5"))
    model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    disturb(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert not any("language_model" in n for n in load_file(tmp_path / "adapter_model.safetensors"))
    policy = Policy(ModelConfig(adapter=str(tmp_path)), tiny("qwen3.5"))
    assert_close(trained_logits(policy), logits(model), rtol=0, atol=1e-4)


def test_with_longrope_a_token_depends_only_on_the_text_before_it(tiny):
    policy = Policy(ModelConfig(), tiny("phi3-longrope"))
    prompts = random_sequences([(2, [1]), (7, [1]), (11, [1]), (15, [1])]).prompts
    uniforms_BT = torch.rand(4, 8, generator=torch.Generator().manual_seed(0))
    sampled = sample_from(policy, prompts, uniforms_BT, temperature=1.0)
    sequences, expected = sampled.sequences, []
    for prompt, response in zip(prompts, sequences.responses_BT.tolist(), strict=True):
        for place, token in enumerate(response):
            alone = from_tokens([(*prompt, *response[:place])], [[token]])
            expected.append(own_measures(policy.reference.model, alone, 1.0)[0])
    expected_N = torch.cat(expected)[sequences.mask_BT.flatten()]
    for logprobs_BT in (sampled.logprobs_BT, policy.logprobs(sequences, 1.0)):
        assert_close(logprobs_BT[sequences.mask_BT], expected_N, rtol=0, atol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_experts_multiply_in_bfloat16_and_learn_in_float32(tiny, monkeypatch, checkpointing):
    def gradient(**settings):
        policy = Policy(ModelConfig(**settings), tiny("qwen3-moe"))
        seen.clear()
        policy.hidden(TEXT).square().sum().backward()
        return policy.backbone.layers[0].mlp.experts.down_proj.grad

    def watched(tokens, weight, **options):
        seen.add(weight.dtype)
        return product(tokens, weight, **options)

    seen, product = set(), torch.nn.functional.grouped_mm
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watched)
    exact, half = gradient(), gradient(dtype="bfloat16", gradient_checkpointing=checkpointing)
    assert seen == {torch.bfloat16} and half.dtype == torch.float32
    assert (half - exact).norm() < 0.2 * exact.norm()
