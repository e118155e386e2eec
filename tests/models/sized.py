"""Runs whose every prompt and response is at its length limit, as `autotune plan` assumes."""

import json

import torch

from benchmarks.speed import reward
from benchmarks.speed.random_model import QWEN_SHAPE, save_random_model
from trainer.models.loading import quiet

GRPO = {"algorithm": "grpo"}
PPO = {"algorithm": "ppo", "rollout.n": 1}
LORA = {"model.lora_rank": 16}


def shape(*sizes, **others):
    """Vocabulary, width, MLP width, layers, query heads and key heads."""
    return dict(zip(QWEN_SHAPE, sizes, strict=True)) | {"pad_token_id": None} | others


def sized_run(folder, model, rows, prompt_tokens, response_tokens, settings):
    """The settings of a run on a random model, which all but never ends a response."""
    family, sizes = model
    torch.manual_seed(0)
    with quiet():
        save_random_model(folder / "model", sizes, family)
    texts = [f"{number}".ljust(prompt_tokens, "x") for number in range(8 * rows)]
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": t}) + "\n" for t in texts))
    settings = {"rollout.n": 4} | settings
    return {
        "model.path": str(folder / "model"),
        "data.train": str(folder / "data.jsonl"),
        "data.batch_size": rows // settings["rollout.n"],
        "data.max_prompt_tokens": prompt_tokens,
        "rollout.max_response_tokens": response_tokens,
        "reward.function": f"{reward.__file__}:arbitrary",
        "actor.lr": 1e-6,
        "eval.prompts": 2,
    } | settings
