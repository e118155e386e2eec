"""Whole runs against release 0.1.0's at the same settings, into reports/release.json."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from transformers.utils import logging

from benchmarks.end_to_end.ours import ROOT, train
from benchmarks.kinds import open_half, sealed_half
from benchmarks.kinds.kind import size
from benchmarks.kinds.pretrained import PYTHIA

_RELEASE, _SEEDS = "6755941", range(3)
# The release would refuse a model that earns nothing in its first few hundred responses.
_WHOLE = {"model.path": PYTHIA, "actor.lr": 3e-5, "reward.allow_constant": True}
_TASKS = {
    "inflect": (open_half.inflect, _WHOLE | size(30, 32, 8)),
    "long_copy": (sealed_half.long_copy, {"actor.lr": 1e-3}),
}


def main() -> None:
    logging.disable_progress_bar()
    report = {}
    with tempfile.TemporaryDirectory() as release:
        files = subprocess.check_output(["git", "archive", _RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=files, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", release], check=True)
        for name, (make, settings) in _TASKS.items():
            task = replace(make(), model=settings.get("model.path", make().model))
            turns = [
                [train(task, values, source) for source in (Path(release), ROOT)]
                for values in (settings | {"algorithm": "grpo", "seed": seed} for seed in _SEEDS)
            ]
            old, new = (
                {key: round(fmean(run[key] for run in runs), 3) for key in runs[0]}
                for runs in zip(*turns, strict=True)
            )
            share = round(new["seconds"] / old["seconds"], 2)
            report[name] = {"release": old, "now": new, "share_of_time": share}
            print(name, report[name], flush=True)
    (ROOT / "reports" / "release.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
