"""How near `kl.controller: hold` keeps KL to its target on `sentiment`. Writes reports/hold.json.

It resumes; delete benchmarks/.work/kinds/outcomes/hold to start again.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import autotune
from benchmarks.kinds.runs import remembered

REPORT = Path(__file__).parents[1] / "reports" / "hold.json"
_STEPS = 42


def held(target: float, coef: float, seed: int) -> dict[str, float]:
    values = {"task": "sentiment", "steps": _STEPS, "seed": seed, "tracking": []}
    values |= {"kl.controller": "hold", "kl.target": target, "kl.coef": coef}
    values |= {"eval.prompts": 16, "eval.every_steps": _STEPS, "checkpoint.save_model": False}
    with tempfile.TemporaryDirectory() as folder:
        autotune.train(None, values, out=folder, progress=False)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    late = [json.loads(line) for line in lines[-_STEPS // 3 :]]
    return {
        "target": target,
        "coef": coef,
        "seed": seed,
        "kl_over_target": round(fmean(step["kl"] for step in late) / target, 2),
        "reward": round(fmean(step["reward"] for step in late if "reward" in step), 2),
    }


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    # `hold` ignores the starting coefficient, so on one seed the two runs would be the same run.
    for seed, coef in enumerate((1e-4, 0.1)):
        for target in (0.05, 0.15, 0.5):
            rows.append(remembered(f"hold/{target}-{coef}", partial(held, target, coef, seed)))
            print(rows[-1], flush=True)
    REPORT.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
