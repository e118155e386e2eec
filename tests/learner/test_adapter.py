"""Going on from an existing LoRA adapter."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.learner.support import make_config, make_learner, train
from trainer.errors import InputError
from trainer.inputs.check import check_inputs
from trainer.inputs.setup import model_folder, prepare
from trainer.sequences import from_tokens

TEXT = from_tokens([(3, 4, 5)], [(6, 7, 8)])


def base_model():
    return AutoModelForCausalLM.from_pretrained(model_folder(make_config()))


@torch.no_grad()
def logprobs_by_peft(folder):
    model = PeftModel.from_pretrained(base_model(), folder) if folder else base_model()
    logits = model(torch.tensor([[3, 4, 5, 6, 7]])).logits[0, 2:]
    return logits.log_softmax(1)[range(3), [6, 7, 8]][None]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Written by peft, with settings that our own adapters never have."""
    torch.manual_seed(0)
    lora = LoraConfig(
        r=4, lora_alpha=3, use_rslora=True, lora_dropout=0.5, target_modules=["q_proj", "down_proj"]
    )
    model = get_peft_model(base_model(), lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    folder = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize(("reference", "algorithm"), [("start", "ppo"), ("base", "grpo")])
def test_a_run_goes_on_from_the_adapter(adapter, reference, algorithm, tmp_path):
    values = {"model.adapter": str(adapter), "model.reference": reference, "algorithm": algorithm}
    bare = make_learner().evaluate("val")
    learner, start = make_learner(values | {"actor.lr": 0.03}), logprobs_by_peft(adapter)
    assert not torch.allclose(start, logprobs_by_peft(None), atol=1e-2)
    torch.testing.assert_close(learner.models.logprobs(TEXT), start, atol=1e-4, rtol=1e-4)
    assert learner.evaluate("val").entropy != bare.entropy
    first, _ = train(learner, 2)
    assert (abs(first.kl) < 1e-5) == (reference == "start")

    expected = start if reference == "start" else logprobs_by_peft(None)
    torch.testing.assert_close(learner.models.logprobs(TEXT, True), expected, atol=1e-4, rtol=1e-4)
    assert learner.reference_intact()
    learner.save_model(tmp_path)
    trained = learner.models.logprobs(TEXT)
    assert not torch.allclose(trained, start, atol=1e-3)
    torch.testing.assert_close(trained, logprobs_by_peft(tmp_path), atol=1e-4, rtol=1e-4)
    stated = "model with that" if reference == "start" else "model without that"
    assert stated in prepare(make_config(values)).notices[-1]


def edited(adapter, folder, **settings):
    shutil.copytree(adapter, folder / "model")
    path = folder / "model" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return {"model.adapter": str(folder)}


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        ({}, {"model.lora_rank": 8}, "model.lora_rank is 8, but model.adapter has 4"),
        ({}, {"model.target_modules": ("v_proj",)}, "keeps its own layers"),
        ({}, {"model.adapter": "/no/such/folder"}, "does not exist"),
        ({"use_dora": True}, {}, r"not plain LoRA \(use_dora\)"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "not plain LoRA"),
        ({"peft_type": "IA3"}, {}, "IA3"),
    ],
)
def test_what_cannot_be_continued_is_refused_before_launch(
    adapter, tmp_path, settings, values, message
):
    with pytest.raises(InputError, match=message):
        check_inputs(make_config(edited(adapter, tmp_path, **settings) | values))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.popitem(), "only one of them has"),
        (lambda weights: weights.update({min(weights): torch.zeros(4, 5)}), "size mismatch"),
        (lambda weights: weights.update({"lm_head.weight": torch.zeros(1)}), "also holds"),
    ],
)
def test_weights_that_do_not_fit_are_refused(adapter, tmp_path, change, message):
    values, path = edited(adapter, tmp_path), tmp_path / "model" / "adapter_model.safetensors"
    weights = load_file(adapter / path.name)
    change(weights)
    save_file(weights, path)
    with pytest.raises(InputError, match=message):
        make_learner(values)


def test_an_adapter_of_another_model_is_pointed_out(adapter, tmp_path):
    values = edited(adapter, tmp_path, base_model_name_or_path="someone/other")
    assert "trained on someone/other" in prepare(make_config(values)).notices[-1]
