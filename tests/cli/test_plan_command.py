import json
import subprocess
import sys

import pytest

from autotune.cli import plan
from trainer.errors import InputError

QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def grpo(tmp_path):
    """The settings of a run on a 7B model, of which there is nothing but its config.json."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    return [f"model.path={tmp_path}", "algorithm=grpo"]


@pytest.fixture
def planned(capsys):
    def run(*arguments, gpus=1):
        plan.command(list(arguments), gpus=gpus, gpu_memory=80, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


def test_full_grpo_on_7b_does_not_fit_one_card_and_lora_does(grpo, planned):
    full, lora = planned(*grpo), planned(*grpo, "model.lora_rank=32")
    assert (full["fits"], lora["fits"]) == (False, True)
    # Weights, gradients and two moments in float32 are 16 bytes for each of 7.6 billion.
    assert full["gpu_gb"] > 113 and 14 < lora["gpu_gb"] <= 80
    assert lora["disk_gb"] < full["disk_gb"] and lora["host_gb"] < full["host_gb"]
    assert "LoRA" in " ".join(full["advice"])


@pytest.mark.parametrize("gpus", [1, 8])
def test_each_advised_change_does_make_it_fit(grpo, planned, gpus):
    _, *fixes = planned(*grpo, gpus=gpus)["advice"]
    assert any("fsdp2" in fix for fix in fixes) == (gpus > 1)
    for fix in fixes:
        changes = [word.rstrip(",:") for word in fix.split() if "=" in word]
        assert changes and planned(*grpo, *changes, gpus=gpus)["fits"]


def test_more_workers_than_gpus_do_not_fit(grpo, planned):
    assert not planned(*grpo, "model.lora_rank=8", "workers=2")["fits"]


def test_a_space_is_planned_for_its_largest_trial(grpo, planned, tmp_path):
    (tmp_path / "space.yaml").write_text("parameters: {model.lora_rank: [8, 0, 64]}")
    assert planned(str(tmp_path / "space.yaml"), *grpo) == planned(*grpo)


def test_another_trainer_cannot_be_planned(planned):
    with pytest.raises(InputError, match="our own trainer"):
        planned("command=[train]")


def test_it_answers_in_words_without_torch(grpo):
    code = "import atexit, sys; from autotune.cli.main import main; "
    code += "atexit.register(lambda: print(sys.modules.keys() & {'torch', 'ray'})); main()"
    command = [sys.executable, "-c", code, "plan", *grpo, "--gpu-memory", "80"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.startswith("The run does not fit 1 × 80 GB")
    assert said.endswith("set()\n")
