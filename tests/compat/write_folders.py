"""Run by a release: writes finished and interrupted folders, and what it prints about them."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from autotune.training import load_run_config, run_folder
from surface import cli

import autotune
from autotune.cluster.connection import ray_cluster

TREE = Path(sys.argv[1])
assert Path(autotune.__file__).is_relative_to(TREE)

SMALL = {"task": "arithmetic", "data.batch_size": 8, "eval.prompts": 64, "tracking": []}
GRPO = SMALL | {"algorithm": "grpo"}
SEARCH = {
    "parameters": {"actor.lr": {"low": 1e-5, "high": 3e-3, "log": True}},
    "sampler": "qmc",
    "resources": {"concurrent": 1},
}
TOO_HOT = SMALL | {"algorithm": "ppo", "steps": 24, "actor.lr": 0.02}
INPUTS = {
    "finished-run": TOO_HOT,
    "stopped-run": TOO_HOT,
    # After the resume it collapses, and has only the release's snapshots to roll back to.
    "stopped-table-run": GRPO
    | {
        "steps": 28,
        "actor.lr": 1e-4,
        "changes": ["22:actor.lr=0.5"],
        "watchdog.mode": "table",
        "watchdog.snapshots.every_steps": 100,
        "eval.every_steps": 100,
    },
    "stopped-command-run": {
        "command": [
            *("{python}", "-S", str(TREE / "tests/outside/fake_trainer.py"), "--trouble=hang"),
            *("--dir={checkpoint_dir}", "--steps={steps}", "--lr={actor.lr}", "--kl={kl_coef}"),
        ],
        "outside.resume_command": ["{command}", "--resume", "{checkpoint}"],
        "outside.grace_s": 0.1,
        "steps": 30,
        "tracking": [],
    },
    "finished-study": SEARCH
    | {
        "base": GRPO | {"steps": 8, "tracking": ["mlflow"]},
        "trials": 6,
        "baselines": ["conservative"],
        "confirmation": {"top": 1, "seeds": 2},
    },
    "stopped-study": SEARCH
    | {"base": GRPO | {"steps": 24}, "trials": 3, "baselines": [], "scheduler": "none"},
}


def interrupted(work, run, step):
    """Press Ctrl-C once the folder `run` has `step` on record."""

    def watch():
        metrics = Path(run, "metrics.jsonl")
        while not metrics.exists() or metrics.read_text().count("\n") <= step:
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
    try:
        work()
    except KeyboardInterrupt:
        assert not Path(run, "result.json").exists()
    else:
        raise AssertionError(f"{run} ended before it could be interrupted")


for name, settings in INPUTS.items():
    Path(f"{name}.yaml").write_text(json.dumps(settings))
autotune.train("finished-run.yaml", out="finished-run")
for name, step in {"stopped-run": 8, "stopped-table-run": 8, "stopped-command-run": 11}.items():
    interrupted(lambda name=name: autotune.train(f"{name}.yaml", out=name), name, step)
# Without --out, the folder's name comes from the config.
nameless = run_folder(load_run_config(Path("stopped-run.yaml")), None).path
shutil.copytree("stopped-run", nameless)
with ray_cluster():
    autotune.sweep("finished-study.yaml", study="finished-study", confirm=True)
    second = "stopped-study/trials/001"
    interrupted(lambda: autotune.sweep("stopped-study.yaml", study="stopped-study"), second, 1)

lines = [f"status {name} --json" for name in INPUTS]
lines += [f"export finished-study --to {target}" for target in ("autotune", "verl", "trl")]
lines += [f"export finished-run --to {target}" for target in ("autotune", "verl")]
lines += ["doctor finished-run --json"]
printed = {line: cli(*line.split(), codes=(0, 3)) for line in lines}
Path("printed.json").write_text(json.dumps(printed))
