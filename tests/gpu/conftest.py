"""`make test-gpu`: sizes, the random model, and reports/gpu.json."""

import gc
import json
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

from autotune.config.loading import load_run_config
from benchmarks.speed import reward
from benchmarks.speed.random_model import QWEN_SHAPE, save_random_model
from trainer.build import build_learner
from trainer.models.loading import forget_models, quiet

REPORT = Path(__file__).parents[2] / "reports" / "gpu.json"
# Full training of this model needs about 17 GB, and transformers' own update more.
_LEAST_BYTES = 22e9
_outcomes = {}


@dataclass(frozen=True)
class Scale:
    shape: dict
    prompts: int
    n: int
    prompt_tokens: int
    response_tokens: int
    max_tokens: int


REAL = Scale(QWEN_SHAPE, prompts=16, n=8, prompt_tokens=128, response_tokens=193, max_tokens=2048)
"""A prompt and all but the last token of a response are 320 tokens: cuDNN's attention has given
NaN gradients at odd multiples of 64."""
_TINY = dict(zip(QWEN_SHAPE, (512, 64, 128, 2, 4, 2), strict=True))
SIMULATED = Scale(_TINY, prompts=4, n=4, prompt_tokens=12, response_tokens=5, max_tokens=272)


@pytest.fixture(scope="session")
def scale():
    if not torch.cuda.is_available():
        pytest.exit("PyTorch sees no GPU. `make test-cuda-sim` runs this without one.", 1)
    if torch.cuda.mem_get_info()[0] < _LEAST_BYTES:
        pytest.exit(f"This needs {_LEAST_BYTES / 1e9:.0f} GB of free GPU memory.", 1)
    return SIMULATED if torch.cuda.get_device_name() == "simulated" else REAL


@pytest.fixture(scope="session")
def figures(scale, tmp_path_factory):
    """What the tests measure. A simulated run's mean nothing, and do not replace the report."""
    measured = {}
    yield measured
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "memory_gb": round(torch.cuda.mem_get_info()[1] / 1e9, 1),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    path = REPORT if scale is REAL else tmp_path_factory.mktemp("report") / REPORT.name
    report = {"machine": machine, "sizes": vars(scale), "checks": _outcomes, **measured}
    path.write_text(json.dumps(report, indent=1) + "\n")


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        _outcomes[report.nodeid.partition("::")[2]] = report.outcome


@pytest.fixture(autouse=True)
def empty_card(figures):
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    forget_models()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def model(scale, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    with quiet():
        save_random_model(folder, scale.shape)
    return str(folder)


@pytest.fixture
def start(scale, model, tmp_path):
    """Builds a GRPO learner on the random model, and gives it with its config."""
    texts = [f"{number}".ljust(scale.prompt_tokens, "x") for number in range(8 * scale.prompts)]
    data = tmp_path / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    settings = {
        "algorithm": "grpo",
        "model.path": model,
        "model.max_tokens": scale.max_tokens,
        "data.train": str(data),
        "data.batch_size": scale.prompts,
        "data.max_prompt_tokens": scale.prompt_tokens,
        "rollout.n": scale.n,
        "rollout.max_response_tokens": scale.response_tokens,
        "reward.function": f"{reward.__file__}:arbitrary",
        "actor.lr": 1e-5,
        "eval.prompts": 2,
    }
    with ExitStack() as stack:

        def build(changes=None):
            config = load_run_config(None, settings | (changes or {}))
            return stack.enter_context(closing(build_learner(config))), config

        yield build
