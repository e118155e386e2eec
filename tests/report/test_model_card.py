"""An export can be published as it is."""

import shutil

import pytest
from huggingface_hub import ModelCard

import autotune
from autotune.config.loading import load_run_config
from autotune.report.model_card import model_card
from autotune.report.text import figure
from autotune.verbs.exporting import export
from tests.models.tiny import base_at

PRIVATE = "confidential"


def reward(solution_str, **_):
    return sum(solution_str.encode()) % 7


@pytest.mark.parametrize("rank", [0, 4])
def test_nothing_private_is_in_an_export(tmp_path, monkeypatch, rank):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = tmp_path / PRIVATE
    config = {
        "model": {"path": base_at(home / "base", "llama"), "lora_rank": rank},
        "data.train": [f"{PRIVATE} {n}=" for n in range(30)],
        "data.val": {PRIVATE: [f"{PRIVATE} {n}?" for n in range(4)]},
        "data.system_prompt": f"{PRIVATE} | <script>",
        "data.batch_size": 2,
        "reward": {"function": reward, "function_kwargs": {PRIVATE: 987654}},
        "rollout": {"stop": [PRIVATE], "max_response_tokens": 4, "temperature": 0.9},
        "kl.controller": "fixed",
        "steps": 1,
        "tracking": [],
    }
    result = autotune.train(config, out=home / "run")
    (home / "run" / "model" / "notes[1].txt").write_text(PRIVATE)
    export(home / "run", "model", out := tmp_path / "out")
    for file in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not file.name.startswith(".") and PRIVATE.encode() not in file.read_bytes(), file
    cards = [ModelCard.load(file) for file in sorted(out.rglob("README.md"))]
    assert [c.data.library_name for c in cards] == ["transformers", "peft"][: 1 + bool(rank)]
    for card in cards:
        assert card.data.base_model is None and "987654" not in card.text
        assert f"| Test | {figure(result.initial_test_score)} | " in card.text
        for row in ("`algorithm` | `grpo`", "`rollout.temperature` | `0.9`", "_prompt` | set, and"):
            assert row in card.text

    shutil.rmtree(home / "run" / "model")
    export(home / "run", "model", tmp_path / "unfinished")
    assert "has not been scored" in (tmp_path / "unfinished" / "README.md").read_text()


def test_names_on_the_hub_are_metadata_and_folders_that_look_like_them_are_not():
    config = load_run_config({"model.path": "org/model", "data.train": "org/set:main@train"})
    card = ModelCard(model_card(config, None, (), adapter=True))
    assert (card.data.base_model, card.data.base_model_relation) == ("org/model", "adapter")
    assert card.data.datasets == ["org/set"]
    assert "org/" not in model_card(config, None, ("model.path", "data.train"), adapter=False)
