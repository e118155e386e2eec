"""Whole runs against release 0.1.0's at the same settings, into reports/release.json."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from transformers.utils import logging

from benchmarks.end_to_end.ours import ROOT, train
from benchmarks.kinds import open_half, sealed_half

_RELEASE, _SEEDS = "6755941", range(3)
_SETTINGS = {"algorithm": "grpo", "actor.lr": 3e-5}
_TASKS = {"inflect": (open_half.inflect, 100), "copy_opening": (sealed_half.copy_opening, 32)}


def main() -> None:
    logging.disable_progress_bar()
    report = {}
    with tempfile.TemporaryDirectory() as release:
        files = subprocess.check_output(["git", "archive", _RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=files, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", release], check=True)
        for name, (task, steps) in _TASKS.items():
            turns = [
                [train(task(), values, source) for source in (Path(release), ROOT)]
                for values in (_SETTINGS | {"steps": steps, "seed": seed} for seed in _SEEDS)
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
