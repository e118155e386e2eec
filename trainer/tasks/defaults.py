"""The config values that each built-in task sets. Importing it does not import torch."""

import os
from pathlib import Path


def _has_gpu() -> bool:
    """Asks the driver's files, since asking torch would take seconds."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


_GSM8K_ON_GPU = {
    "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
    "data.batch_size": 64,
    "rollout.max_response_tokens": 512,
    "eval.prompts": 512,
    "steps": 100,
}
_GSM8K_ON_CPU = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.batch_size": 4,
    "rollout.max_response_tokens": 192,
    "eval.prompts": 32,
    "steps": 8,
}
DEVICE_DEFAULTS = {"gsm8k": {"cuda": _GSM8K_ON_GPU, "cpu": _GSM8K_ON_CPU}}
"""What `model.device` changes. With `auto`, a task goes by the machine that reads the config."""

BUILT_MODELS = ("arithmetic", "calculator")
"""The tasks that build a model of their own."""
TASK_TOOLS = {"calculator": (f"{Path(__file__).with_name('calculator.py')}:calculate",)}

TASKS: dict[str, dict[str, object]] = {
    "sentiment": {
        "model.path": "EleutherAI/pythia-14m",
        "steps": 24,
        "data.batch_size": 16,
        "rollout.max_response_tokens": 12,
        "actor.lr": 2e-5,
        "critic.lr": 1e-4,
        "kl.coef": 0.005,
        "eval.prompts": 64,
    },
    "arithmetic": {
        "steps": 40,
        "data.batch_size": 16,
        "rollout.n": 8,
        "rollout.max_response_tokens": 4,
        "actor.lr": 1e-3,
        "critic.lr": 1e-3,
        "eval.prompts": 256,
    },
    "calculator": {
        "steps": 30,
        "data.batch_size": 16,
        "rollout.max_response_tokens": 32,
        "rollout.max_turns": 3,
        "eval.prompts": 256,
    },
    "gsm8k": {
        **(_GSM8K_ON_GPU if _has_gpu() else _GSM8K_ON_CPU),
        "rollout.n": 4,
        "actor.lr": 1e-6,
        "critic.lr": 1e-5,
    },
}
