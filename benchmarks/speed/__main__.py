"""Measure speed and memory, print them, and write reports/speed.json."""

import argparse
import json
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from autotune.process.telemetry import switch_off_telemetry
from benchmarks.speed.experiments import (
    Figures,
    against_peer,
    beside_a_busy_core,
    larger_batch,
    sharding,
    two_workers,
)
from benchmarks.speed.overheads import overheads
from benchmarks.speed.turns import PEERS_PYTHON, ROOT
from benchmarks.speed.workloads import Workloads
from trainer.errors import InputError

# What each part runs, for how many timed steps, and about how many seconds two slow cores need.
_PARTS: dict[str, tuple[Callable[[Workloads, int], Figures], int, int]] = {
    "grpo": (lambda workloads, steps: against_peer(workloads.grpo(), steps), 7, 100),
    "busy": (lambda workloads, steps: beside_a_busy_core(workloads.grpo(), steps), 5, 40),
    "lora": (lambda workloads, steps: against_peer(workloads.lora(), steps), 3, 280),
    "ppo": (lambda workloads, steps: against_peer(workloads.ppo(), steps), 7, 160),
    "tools": (lambda workloads, steps: against_peer(workloads.tools(), steps), 3, 200),
    "batch": (larger_batch, 3, 80),
    "workers": (lambda workloads, steps: two_workers(workloads.grpo(), steps), 7, 90),
    "sharding": (sharding, 2, 240),
    "overheads": (overheads, 3, 100),
    "qwen-shape": (lambda workloads, steps: against_peer(workloads.qwen_shape(), steps), 5, 200),
}
_GPU_PARTS = ["qwen-shape"]


def main() -> None:
    options = _options()
    switch_off_telemetry()
    torch.set_num_threads(options.threads)
    deadline = time.monotonic() + 60 * options.minutes
    on_cpu = [name for name in _PARTS if name not in _GPU_PARTS]
    every = on_cpu if options.device == "cpu" else _GPU_PARTS
    results: Figures = {"machine": _machine(options.device, options.threads), "unmeasured": every}
    earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
    if earlier.get("machine") == results["machine"] and (options.only or earlier.get("unmeasured")):
        results = {"unmeasured": []} | earlier
    with tempfile.TemporaryDirectory() as scratch:
        workloads = Workloads(options.threads, options.device, Path(scratch), options.gsm8k)
        for number, name in enumerate(options.only or results["unmeasured"]):
            run, steps, seconds = _PARTS[name]
            if number and time.monotonic() + seconds > deadline:
                continue
            results[name] = _rounded(run(workloads, options.steps or steps))
            results["unmeasured"] = [other for other in results["unmeasured"] if other != name]
            _show(name, results[name])
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    if left := results["unmeasured"]:
        print(f"\nRun this again to measure: {', '.join(left)}")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, help="keeps the other parts' results")
    parser.add_argument(
        "--minutes", type=float, default=8, help="starts no part that would overrun"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--steps", type=int, help="timed steps, in place of each part's own")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training file; else the hub's")
    parser.add_argument("--out", type=Path, help="in place of reports/speed[-cuda].json")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if not PEERS_PYTHON.exists():
        parser.error("TRL's environment is missing: run `make .venv-peers`")
    name = "speed.json" if options.device == "cpu" else "speed-cuda.json"
    options.out = options.out or ROOT / "reports" / name
    options.out.parent.mkdir(parents=True, exist_ok=True)
    return options


def _machine(device: str, threads: int) -> Figures:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    ask = "import importlib.metadata as m; print(m.version('trl'))"
    return {
        "cpu": next(names, platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "threads": threads,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "trl": subprocess.check_output([PEERS_PYTHON, "-c", ask], text=True).strip(),
    }


def _rounded(figures: Figures) -> Any:
    return json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))


def _show(name: str, figures: Figures) -> None:
    print(f"\n{name}")
    for key, value in figures.items():
        if not isinstance(value, dict):
            print(f"  {key}: {value}")
            continue
        floor = f", {value['times_floor']:.2f}× the floor" if "times_floor" in value else ""
        print(
            f"  {key}: {value['tokens_per_second']:.0f} tokens/s, {value['step_seconds']:.2f} s a "
            f"step{floor}, {value['peak_mb']:.0f} MB"
        )
        if phases := value["phase_seconds"]:
            print("    " + ", ".join(f"{phase} {s:.2f}" for phase, s in phases.items()))


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
