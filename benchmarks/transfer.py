"""Whether the best step size carries between models, and between LoRA and full training.

It writes reports/transfer.json. To start again, delete benchmarks/.work/kinds/outcomes/transfer.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch

import autotune
from autotune.process.telemetry import switch_off_telemetry
from autotune.store.run_folder import RunFolder
from benchmarks import verbs
from benchmarks.kinds.runs import remembered

REPORT = Path(__file__).parents[1] / "reports" / "transfer.json"
_PYTHIA, _SMOL = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-{}-Instruct"
_MODELS = {
    "pythia-14m": (_PYTHIA, 0, (3e-6, 1e-5, 3e-5, 1e-4)),
    "pythia-14m-lora": (_PYTHIA, 16, (1e-4, 3e-4, 1e-3, 3e-3)),
    "smol-135m": (_SMOL.format("135M"), 0, (1e-5, 3e-5, 1e-4, 3e-4)),
    "smol-135m-lora": (_SMOL.format("135M"), 16, (3e-4, 1e-3, 3e-3, 1e-2)),
    "smol-360m-lora": (_SMOL.format("360M"), 16, (3e-4, 1e-3, 3e-3)),
}
"""The model, LoRA's rank, and the learning rates to try without a watchdog."""


def measured(path: str, rank: int, lr: float | str, seed: int) -> dict[str, float]:
    values = {"model.path": path, "model.lora_rank": rank, "actor.lr": lr, "seed": seed}
    values |= {"watchdog.mode": "auto" if lr == "auto" else "off", "eval.every_steps": 16}
    with tempfile.TemporaryDirectory() as out:
        result = autotune.train(None, verbs.settings() | values, out=out, progress=False)
        steps = [one for one in RunFolder(Path(out)).read_metrics() if one.update_kl]
    return {
        "gain": result.test_score - result.initial_test_score,
        "lr": median(one.lr for one in steps),
        "first_update_kl": steps[0].update_kl,
        "update_kl": median(one.update_kl for one in steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transfer", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, help="these only; writes no report")
    given = parser.parse_args()
    switch_off_telemetry()
    torch.set_num_threads(1)
    report: dict[str, dict] = {}
    for name in given.models or _MODELS:
        path, rank, rates = _MODELS[name]
        for lr in (*rates, "auto"):
            runs = [
                remembered(f"transfer/{name}-{lr}-{seed}", partial(measured, path, rank, lr, seed))
                for seed in range(3 if path == _PYTHIA else 1)
            ]
            row = {key: float(f"{fmean(run[key] for run in runs):.3g}") for key in runs[0]}
            report.setdefault(name, {})[str(lr)] = row
            print(name, lr, row, flush=True)
    if not given.models:
        REPORT.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
