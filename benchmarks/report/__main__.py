"""How the report and `status` do on large studies: time, size and spikes kept.

The studies are generated, with every signal on every step, and kept in benchmarks/.work.
"""

import json
import os
import platform
import random
import re
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

from autotune.config.loading import dump_config, load_run_config
from autotune.report.html.curves import PANELS
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, Rollout, RunResult, SampleSet
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Manifest, Range, TrialRecord
from trainer.interface import Sample
from trainer.signals import Signals

ROOT = Path(__file__).parents[2]
WORK = ROOT / "benchmarks" / ".work" / "report"
RANGES = {
    "actor.lr": Range(low=1e-6, high=1e-3, log=True),
    "kl.coef": Range(low=1e-3, high=0.3, log=True),
    "kl.target": Range(low=0.03, high=0.15),
    "data.batch_size": Range(choices=[16, 32, 64]),
}
FLOATS = [field.name for field in fields(Signals) if field.type == float | None]
REPEATS = 3


def spikes(number: int, steps: int) -> dict[tuple[str, int], float]:
    """One upward and one downward spike, each a single step wide, in every signal of a trial."""
    rng = random.Random(number)
    return {
        (panel.signal, step): value
        for panel in PANELS
        for step, value in zip(rng.sample(range(1, steps + 1), 2), (9.0, -9.0), strict=True)
    }


def write_run(run: RunFolder, number: int, steps: int, config: str) -> RunResult:
    rng, planted = random.Random(-number), spikes(number, steps)
    run.write_config(config)
    for step in range(1, steps + 1):
        values = {name: planted.get((name, step), rng.random()) for name in FLOATS}
        run.append_metrics(Signals(step=step, policy_step=step, **values))
        if step % 5 == 0:
            said = {"prompt": "question " * 60, "response": "answer " * 150, "pick": "typical"}
            run.append_rollouts(Rollout(step=step, reward=rank / 4, **said) for rank in range(4))
        if step % 25 == 0:
            message = f"Update KL was {rng.random():.3f}, above 0.04; undid it and cut the rate."
            run.append_incident(Incident(step=step, rule="guard", action="undo", message=message))
    for moment in ("start", "before_rollback", "end"):
        samples = [Sample("question " * 60, "answer " * 300, rng.random()) for _ in range(8)]
        run.append_samples(SampleSet(step=steps, moment=moment, samples=samples))
    score = rng.random()
    result = RunResult(
        status="completed",
        healthy=number % 7 > 0,
        kl=rng.random(),
        score=score,
        initial_test_score=0.1,
        test_score=score,
        steps=steps,
        interventions=steps // 25,
    )
    run.write_result(result)
    return result


def generate(trials: int, steps: int) -> StudyFolder:
    study = StudyFolder(WORK / f"{trials}x{steps}")
    study.write_manifest(Manifest(name=study.path.name, trials=trials, parameters=RANGES))
    config = dump_config(load_run_config(None, ["task=sentiment"]), study.run(0).path)
    for number in range(len(study.read_trials()), trials):
        study.run(number).cut_back(0)
        result, rng = write_run(study.run(number), number, steps, config), random.Random(number)
        params = {
            "actor.lr": 10 ** rng.uniform(-6, -3),
            "kl.coef": 10 ** rng.uniform(-3, -0.6),
            "kl.target": rng.uniform(0.03, 0.15),
            "data.batch_size": rng.choice([16, 32, 64]),
        }
        figures = result.model_dump(include=set(TrialRecord.model_fields))
        record = TrialRecord(
            number=number, state="complete", params=params, feasible=result.healthy, **figures
        )
        study.write_trial(record)
    return study


def timed(*arguments: str | Path) -> dict[str, float]:
    """The median time of a whole command, Python's start included."""
    walls, cpus = [], []
    for _ in range(REPEATS):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        started = time.perf_counter()
        command = [Path(sys.executable).with_name("autotune"), *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        walls.append(time.perf_counter() - started)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    medians = {"seconds": statistics.median(walls), "cpu_seconds": statistics.median(cpus)}
    return {name: round(value, 2) for name, value in medians.items()}


def spikes_kept(page: Path, steps: int) -> dict[str, int]:
    data = re.search(r'type="application/json">(.*?)</script>', page.read_text(), re.DOTALL)
    found = []
    for number, trial in enumerate(json.loads(data[1])["trials"]):
        for (signal, step), value in spikes(number, steps).items():
            curve = trial["curves"][signal]
            found.append((step, value) in zip(curve["steps"], curve["values"], strict=True))
    return {"spikes": len(found), "spikes_kept": sum(found)}


def main() -> None:
    long, wide, page = generate(200, 1000), generate(1000, 25), WORK / "report.html"
    results = {
        "machine": f"{os.cpu_count()} cores, {platform.machine()}",
        "report_200_trials_1000_steps": {
            **timed("report", long.path, "-o", page),
            "megabytes": round(page.stat().st_size / 1e6, 1),
            **spikes_kept(page, 1000),
        },
        "status_1000_trials": timed("status", wide.path),
        "status_json_1000_trials": timed("status", wide.path, "--json"),
        "load_average": round(os.getloadavg()[0], 1),
    }
    text = json.dumps(results, indent=2) + "\n"
    (ROOT / "reports" / "report.json").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
