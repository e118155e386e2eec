"""`make bench-end-to-end`, into reports/end-to-end.json and docs/end-to-end.png. It resumes."""

import json
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev

import optuna
import torch
from matplotlib.figure import Figure
from transformers.utils import logging

from benchmarks.end_to_end import peer
from benchmarks.end_to_end.ours import ROOT, timed, train
from benchmarks.end_to_end.tasks import TASKS, task_named
from benchmarks.kinds.runs import remembered

_FRESH_SEEDS = range(1000, 1004)
_LENGTHS = (2 / 3, 1, 3 / 2)
"""Of our runs, in lengths of the peer's trial."""


def _ours(name: str, steps: int, seed: int) -> dict[str, float]:
    values = {"steps": steps, "seed": seed}
    return remembered(
        f"end-to-end/ours-{name}-{steps}-{seed}", lambda: train(task_named(name), values)
    )


def _summary(tests: list[float], seconds: float) -> dict[str, float]:
    return {"test": fmean(tests), "error": stdev(tests) / len(tests) ** 0.5, "seconds": seconds}


def _winner(trials: list[dict]) -> dict:
    return max((one for one in trials if one["score"] is not None), key=lambda one: one["score"])


def _searched(name: str, trials: list[dict], start_up: float) -> dict:
    """Its winner on fresh seeds, and the test score of the leader after each trial."""
    params = _winner(trials)["params"]
    fresh = [peer.run(name, params, seed) for seed in _FRESH_SEEDS]
    times = list(accumulate((one["seconds"] for one in trials), initial=start_up))[1:]
    return _summary([one["test"] for one in fresh], times[-1]) | {
        "params": params,
        "one_run_seconds": start_up + fmean(map(peer.seconds, fresh)),
        "curve": [[at, _winner(trials[: n + 1])["test"]] for n, at in enumerate(times)],
    }


def _measure(name: str) -> dict:
    trials, start_up = peer.search(name), timed("import optuna; from trl import GRPOTrainer")
    found = {
        "tpe": _searched(name, trials, start_up),
        "pruned": _searched(name, peer.pruned(trials), start_up),
        "ours": {},
    }
    for steps in (round(share * TASKS[name][1]) for share in _LENGTHS):
        runs = [_ours(name, steps, seed) for seed in _FRESH_SEEDS]
        own = _summary([one["test"] for one in runs], fmean(one["seconds"] for one in runs))
        ratios = {f"{k}_times": found[k]["seconds"] / own["seconds"] for k in ("tpe", "pruned")}
        found["ours"][steps] = own | ratios
    return found


def _plot(report: dict, out: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, 3), report.items(), strict=True):
        ours, tpe = found["ours"].values(), found["tpe"]
        seconds, tests, errors = ([one[k] for one in ours] for k in ("seconds", "test", "error"))
        axes.errorbar(seconds, tests, errors, marker="o", label="autotune train")
        for arm, label, colour in (("tpe", "TRL + TPE", "C1"), ("pruned", "with pruning", "C2")):
            own = found[arm]
            axes.step(
                *zip(*own["curve"], strict=True), colour, where="post", label=label, alpha=0.6
            )
            axes.errorbar(own["seconds"], own["test"], own["error"], marker="s", color=colour)
        point = tpe["one_run_seconds"], tpe["test"], tpe["error"]
        axes.errorbar(*point, fmt="C3D", label="TRL, told the best settings")
        axes.set(title=name, xscale="log", xlabel="CPU seconds", ylabel="Test score")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(out, dpi=90)


def main() -> None:
    logging.disable_progress_bar()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    text = json.dumps({name: _measure(name) for name in TASKS})
    report = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    (ROOT / "reports" / "end-to-end.json").write_text(json.dumps(report) + "\n")
    _plot(report, ROOT / "docs" / "end-to-end.png")


if __name__ == "__main__":
    main()
