"""Loading models as people save them, keeping them between trials, and refusing the rest."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import LlamaConfig

from tests.models.tiny import RECURRENT, random_sequences, save_model
from trainer.errors import InputError
from trainer.models.batches import split_rows
from trainer.models.config import ModelConfig
from trainer.models.loading import forget_models, load_frozen, read_model
from trainer.models.placement import place
from trainer.models.policy import Policy

SEQUENCES = random_sequences([(4, [3, 2])])


def test_a_model_is_read_once_until_its_files_change(tmp_path):
    path = save_model(tmp_path, "llama")
    first = load_frozen(path)
    assert load_frozen(path) is first
    save_model(tmp_path, "llama", num_hidden_layers=1)
    second = load_frozen(path)
    assert second.config.num_hidden_layers == 1
    forget_models()
    assert load_frozen(path) is not second


def test_the_reference_outlives_its_files_being_overwritten(tmp_path):
    policy = Policy(ModelConfig(), save_model(tmp_path, "llama"))
    before = policy.logprobs(SEQUENCES, 1.0, reference=True)
    weights = tmp_path / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert policy.logprobs(SEQUENCES, 1.0, reference=True).equal(before)


@pytest.mark.parametrize("form", ["float16", "bfloat16", "shards", "pickle"])
def test_models_saved_in_other_ways_train_in_float32(tiny, tmp_path, form):
    model = read_model(tiny("qwen2-tied"), "causal").to(getattr(torch, form, torch.float32))
    model.save_pretrained(tmp_path, max_shard_size="20KB" if form == "shards" else "1GB")
    if form == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    policy = Policy(ModelConfig(), str(tmp_path))
    assert {weight.dtype for weight in policy.named_parameters().values()} == {torch.float32}
    expected = Policy(ModelConfig(), tiny("qwen2-tied")).logprobs(SEQUENCES, 1.0)
    assert_close(policy.logprobs(SEQUENCES, 1.0), expected, rtol=0, atol=0.05)


def _cut_short(path: Path):
    path.write_bytes(path.read_bytes()[:5000])


def _replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", Path.unlink, "model.safetensors"),
        ("model.safetensors", _cut_short, "Cannot load the model"),
        ("config.json", _replace("{", "["), "JSON"),
        ("config.json", _replace('"llama"', '"alpaca"'), "alpaca"),
        ("config.json", _replace('size": 48', 'size": 64'), "shape"),
        ("config.json", _replace('layers": 2', 'layers": 3'), "no weights"),
    ],
)
def test_a_damaged_folder_is_bad_input(tiny, tmp_path, file, damage, message):
    shutil.copytree(tiny("llama"), tmp_path / "model")
    damage(tmp_path / "model" / file)
    with pytest.raises(InputError, match=message):
        Policy(ModelConfig(), str(tmp_path / "model"))


def test_a_model_of_the_wrong_kind_is_refused_and_not_given_random_weights(tiny):
    with pytest.raises(InputError, match="not a sequence classifier"):
        load_frozen(tiny("llama"), "classifier")
    with pytest.raises(InputError, match="not a causal language model"):
        Policy(ModelConfig(), tiny("llama", classifier=True))


def test_an_encoder_is_not_taken_for_a_causal_model(tiny):
    with pytest.raises(InputError, match="not a causal language model"):
        Policy(ModelConfig(), tiny("bert"))


@pytest.mark.parametrize("name", RECURRENT)
def test_a_model_that_cannot_be_batched_is_refused(tiny, name):
    with pytest.raises(InputError, match="not supported"):
        Policy(ModelConfig(), tiny(name))


@pytest.mark.parametrize(
    ("native", "stored", "hidden_size", "expected"),
    [
        (True, torch.bfloat16, 128, torch.bfloat16),
        (True, torch.float16, 128, torch.float32),
        (True, torch.float16, 4096, torch.bfloat16),
        (False, torch.bfloat16, 4096, torch.float32),
    ],
)
def test_a_gpu_is_picked_with_bfloat16_where_it_suits(
    monkeypatch, native, stored, hidden_size, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    model = LlamaConfig(dtype=stored, hidden_size=hidden_size)
    placement = place(ModelConfig(), model)
    assert placement.device == torch.device("cuda", 1)
    assert placement.dtype == expected
    assert place(ModelConfig(device="cpu"), model).dtype == torch.float32


def test_asking_for_a_missing_gpu_is_bad_input(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no GPU"):
        place(ModelConfig(device="cuda"))


@given(lengths=st.lists(st.integers(1, 50), max_size=30), budget=st.integers(1, 200))
def test_micro_batches_cover_the_rows_within_the_budget(lengths, budget):
    batches = split_rows(lengths, budget)
    assert [row for batch in batches for row in batch] == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[row] for row in batch) <= budget
