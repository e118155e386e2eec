"""Sizes from config.json, and the snapshots that fit beside them."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from autotune.config.search_space import load_search_space
from autotune.run.snapshot_budget import budget_snapshots
from autotune.watchdog.config import WatchdogConfig
from benchmarks.speed.random_model import QWEN_SHAPE
from trainer.config import TrainerConfig
from trainer.footprint import estimate
from trainer.models.shape import ModelShape

GB = 1e9


@pytest.mark.parametrize("name", ["neox", "gpt2-tied", "llama", "qwen2-tied", "qwen3-moe", "phi3"])
def test_parameters_are_counted_from_the_config(tiny, name):
    folder = Path(tiny(name))
    shape = ModelShape.of(json.loads((folder / "config.json").read_text()))
    stored = load_file(folder / "model.safetensors")
    matrices = [t for key, t in stored.items() if t.dim() > 1 and "wpe" not in key]
    assert shape.parameters == pytest.approx(sum(t.numel() for t in matrices), rel=0.01)


@pytest.mark.parametrize(("space", "copied"), [("gsm8k_grpo", "state"), ("gsm8k_ppo", "weights")])
def test_the_shipped_gpu_spaces_fit_their_card_and_have_undo(space, copied, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**QWEN_SHAPE, "dtype": "bfloat16"}))
    (tmp_path / "model.safetensors").touch()
    path = Path(__file__).parents[2] / "search_spaces" / f"{space}.yaml"
    config = load_search_space(path, {"model.path": str(tmp_path)}).base
    footprint = estimate(config, True, 80 * GB)
    assert footprint.parameters == pytest.approx(494e6, rel=0.001)
    assert footprint.least_bytes < footprint.peak_bytes <= 80 * GB
    assert budget_snapshots(footprint.state_bytes, config.watchdog).undo == copied
    assert config.rollout.engine == "auto"


@pytest.mark.parametrize(
    ("stored", "machine", "width"),
    [("bfloat16", "x86_64", 6), ("float32", "x86_64", 4), ("bfloat16", "aarch64", 4)],
)
def test_a_half_size_copy_is_counted_only_where_one_is_made(
    stored, machine, width, tmp_path, monkeypatch
):
    published = {**QWEN_SHAPE, "model_type": "qwen2", "dtype": stored}
    (tmp_path / "config.json").write_text(json.dumps(published))
    monkeypatch.setattr(platform, "machine", lambda: machine)
    config = TrainerConfig(model={"path": str(tmp_path), "lora_rank": 1})
    footprint = estimate(config, False)
    assert footprint.weights / footprint.parameters == pytest.approx(width, rel=0.01)


def test_the_estimate_needs_no_torch():
    code = "import sys, trainer.footprint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(state=st.integers(3, 10**12), host=st.floats(0, 1e13), disk=st.floats(0, 1e13))
def test_snapshots_fit_whenever_the_least_of_them_would(state, host, disk):
    config = WatchdogConfig()
    budget, least = (
        budget_snapshots(state, config, host, disk),
        budget_snapshots(state, config, 0, 0),
    )
    assert budget.undo and budget.keep >= 2
    assert budget.fits == (least.host_bytes <= host and least.disk_bytes <= disk)
    assert budget.fits == (budget.host_bytes <= host and budget.disk_bytes <= disk)
    whole = budget.fits and budget.keep == config.snapshots.keep and not budget.weights_only
    assert (budget.shortage(config, host, disk) is None) == whole
