"""Which trial should win a close sweep, judged by gold on fresh seeds, into reports/ties.json.

Each task runs eight settings on four seeds. Each seed in turn stands for a sweep, and the winner
is worth its mean gold on the seeds that did not choose it. It resumes.
"""

import json
from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean

import torch
from scipy.stats.qmc import Sobol
from transformers.utils import logging

from autotune.judge.compare import Estimate
from autotune.judge.ranking import Contender, contest_all
from autotune.process.telemetry import switch_off_telemetry
from benchmarks.kinds import open_half, sealed_half
from benchmarks.kinds.kind import Kind
from benchmarks.kinds.runs import Outcome, outcome

REPORT = Path(__file__).parents[1] / "reports" / "ties.json"
_TASKS = {
    "checked": ("digits", "gcd", "number_sorting"),
    "learned": ("about_money", "about_weather"),
}
_SEEDS, _TRIALS = range(4), 8

Runs = Sequence[Sequence[Outcome]]
"""For each trial, its runs on the seeds that choose. The first trial is the one with no tuning."""


def _settings(reward: str) -> list[dict[str, object]]:
    sampled: list[dict[str, object]] = [{}]
    for kl, entropy, half in Sobol(3, seed=0).random(_TRIALS)[1:].tolist():
        values = {"actor.entropy_coef": 1e-4 * 300**entropy, "kl.coef": 1e-4 * 3000**kl}
        if reward == "learned":
            values = {"kl.controller": "hold", "kl.target": 0.05 * 24**kl}
        sampled.append(values | {"actor.mini_batch_size": 4 if half < 0.5 else None})
    return sampled


def _tied(runs: Runs) -> list[Contender]:
    """The healthy trials that are within noise of the top score, from the highest score down."""
    contenders = [
        Contender(
            number,
            Estimate.over_seeds([Estimate(one.result["score"], 0, one.by_prompt) for one in own]),
            all(one.result["beats_start"] for one in own),
        )
        for number, own in enumerate(runs)
        if own and all(one.result["healthy"] for one in own)
    ]
    found = contest_all(contenders)
    top, *rest = sorted(contenders, key=lambda one: -one.estimate.value)
    return [top, *(one for one in rest if found[one.number].tied)]


def _lowest_kl(runs: Runs) -> int:
    tied = [one.number for one in _tied([own[:1] for own in runs])]
    return min(tied, key=lambda number: runs[number][0].result["kl"])


def _highest_score(runs: Runs) -> int:
    return _tied([own[:1] for own in runs])[0].number


def _untuned_first(runs: Runs) -> int:
    """The highest score, unless the run with no tuning ties with it."""
    return min(_tied([own[:1] for own in runs]), key=lambda one: one.number > 0).number


def _leaders_rerun(runs: Runs) -> int:
    """At the same cost: two trials fewer, and the two leaders run again on a second seed."""
    runs = runs[:-2]
    first = _highest_score(runs)
    second = _highest_score([own * (number != first) for number, own in enumerate(runs)])
    return _tied([own * (number in (first, second)) for number, own in enumerate(runs)])[0].number


RULES: dict[str, Callable[[Runs], int]] = {
    "untuned": lambda _: 0,
    "lowest_kl": _lowest_kl,
    "highest_score": _highest_score,
    "untuned_first": _untuned_first,
    "leaders_rerun": _leaders_rerun,
}


def _worth(kind: Kind, reward: str) -> dict[str, float]:
    table = [[outcome(kind, s, values, "ties") for s in _SEEDS] for values in _settings(reward)]

    def gold(rule: Callable[[Runs], int], choosing: Sequence[int]) -> float:
        winner = rule([[own[seed] for seed in choosing] for own in table])
        return fmean(table[winner][seed].gold for seed in _SEEDS if seed not in choosing)

    pairs = list(permutations(_SEEDS, 2))
    return {name: round(fmean(gold(rule, two) for two in pairs), 3) for name, rule in RULES.items()}


def main() -> None:
    switch_off_telemetry()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    kinds, report = {kind.name: kind for kind in (*open_half.KINDS, *sealed_half.KINDS)}, {}
    for reward, names in _TASKS.items():
        for name in names:
            report[name] = {"reward": reward, **_worth(kinds[name], reward)}
            print(name, report[name], flush=True)
    REPORT.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
