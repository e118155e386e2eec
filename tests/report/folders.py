"""Made-up run and study folders, in the shapes that real ones take."""

import math
import random
from statistics import fmean

import yaml

from autotune.store.run_folder import RunFolder
from autotune.store.run_records import HeldOut, Incident, Rollout, RunResult, SampleSet
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Confirmation, Manifest, Range, Rerun, TrialRecord
from trainer.interface import Sample
from trainer.signals import Signals

START = 0.4
RANGES = {
    "actor.lr": Range(low=1e-6, high=1e-3, log=True),
    "kl.coef": Range(low=1e-3, high=0.3, log=True),
    "data.batch_size": Range(choices=[16, 32]),
    "reward.clip": Range(choices=[[-1.0, 1.0], [-2.0, 2.0], None]),
}
PARAMS = {"actor.lr": 3e-5, "kl.coef": 0.02, "data.batch_size": 16, "reward.clip": None}


def signals(step, steps, score=0.8, rng=random, **fields):
    level = START + (score - START) * step / steps
    values = {
        "policy_step": step,
        "reward": level + rng.gauss(0, 0.03),
        "reward_variance": 0.2 + rng.gauss(0, 0.01),
        "kl": 0.1 * step / steps + rng.random() / 100,
        "update_kl": 0.004 + rng.random() / 500,
        "entropy": 4.5 - step / steps + rng.gauss(0, 0.05),
        "response_tokens": 15 + rng.random(),
        "repetition": rng.random() / 20,
        "value_loss": 0.3 * rng.random(),
        "explained_variance": 0.6 + 0.3 * step / steps + rng.gauss(0, 0.02),
        "grad_norm": 2 + rng.random(),
        "lr": 3e-5,
        "kl_coef": 0.02,
        "step_seconds": 0.5 + rng.random() / 10,
    }
    if step % max(steps // 4, 1) == 0:
        values |= {"score": level, "score_error": 0.02, "healthy": True}
    return Signals(step=step, **values | fields)


def write_run(
    run,
    steps=12,
    score=0.8,
    *,
    config=None,
    ended=True,
    rollback=False,
    said="a fine film",
    lr=3e-5,
    kl_coef=0.02,
    **result,
):
    rng = random.Random(steps)
    config = {"steps": steps, "seed": 3, "actor": {"lr": lr}, **(config or {})}
    run.write_config(yaml.safe_dump(config))
    cut = float(f"{lr / 3:.6g}")
    run.append_metrics(Signals(step=0, score=START))
    for step in range(1, steps + 1):
        rate = cut if rollback and step > steps // 2 else lr
        run.append_metrics(signals(step, steps, score, rng, lr=rate, kl_coef=kl_coef))
    moments = {"start": 0}
    if rollback:
        moments["before_rollback"] = steps // 2
        run.append_incident(
            Incident(
                step=steps // 2,
                rule="collapse",
                action="rollback",
                severity="alarm",
                message=f"Reward fell from 0.61 to 0.08; rolled back ({said}).",
                restored_to=steps // 4,
                knobs_before={"lr": lr},
                knobs_after={"lr": cut},
            )
        )
        result = {"interventions": 1, "settled": {"actor.lr": cut}, **result}
    for moment, step in (moments | ({"end": steps} if ended else {})).items():
        sample = Sample(f"The movie was {said}", f"{said} ({moment})", score)
        run.append_samples(SampleSet(step=step, moment=moment, samples=[sample]))
    if ended:
        figures = {
            "status": "completed",
            "healthy": True,
            "kl": abs(score - START) / 2,
            "initial_score": START,
            "score": score,
            "initial_test_score": START,
            "test_score": score - 0.01,
            "test_score_error": 0.02,
            "steps": steps,
            "returned_step": steps,
            "seconds": steps * 0.6,
            "versions": {"torch": "2.13.0"},
        }
        run.write_result(RunResult(**figures | result))
        add_test(run, (figures | result)["test_score"])
    return run


def add_test(run, score, prompts=64):
    """Prompts differ far more than runs do, so only pairing them shows a small gap."""
    if score is None:
        return
    hard, luck = random.Random(0), random.Random(score)
    spread = [hard.gauss(0, 0.3) + luck.gauss(0, 0.05) for _ in range(prompts)]
    by_prompt = {"score": [score + one - fmean(spread) for one in spread]}
    run.path.mkdir(parents=True, exist_ok=True)
    run.append_held_out(
        HeldOut(step=0, moment="test", figures={"score": score}, by_prompt=by_prompt)
    )


def add_rollouts(run, steps=12, said="a fine film"):
    for step in range(1, steps + 1):
        run.append_rollouts(
            Rollout(
                step=step,
                prompt=f"Review {step}:",
                response=f"{said} ({pick})",
                reward=reward,
                components={"format": 1.0},
                pick=pick,
            )
            for pick, reward in (("best", step), ("typical", 0.5), ("worst", -step))
        )


def make_run(path, **options):
    return write_run(RunFolder(path), **options)


def make_study(path, trials, *, name="study", asked=None, **manifest):
    """Each of `trials` holds the arguments of `add_trial`."""
    study = StudyFolder(path)
    fields = {
        "parameters": RANGES,
        "command": ["sweep", "space.yaml", "--study", "elsewhere"],
        "versions": {"optuna": "5.1.0"},
    }
    study.write_manifest(Manifest(name=name, trials=asked or len(trials), **fields | manifest))
    for number, trial in enumerate(trials):
        add_trial(study, number, **trial)
    if any(trial.feasible for trial in study.read_trials()):
        study.write_best("task: sentiment\nactor:\n  lr: 3.0e-05\n")
    return study


def add_trial(study, number, *, state="complete", baseline=None, params=None, within=True, **run):
    if state == "failed":
        run = {"steps": 1, "status": "failed", "healthy": False, "reason": "out of memory", **run}
    params = PARAMS | (params or {})
    run = {"lr": params["actor.lr"], "kl_coef": params["kl.coef"], **run}
    result = write_run(study.run(number), ended=state != "running", **run).read_result()
    figures = {}
    if result:
        figures = result.model_dump(include={"steps", "seconds", "interventions", "settled"})
        figures["reason"] = result.reason or "; ".join(result.problems) or None
    if result and state != "failed":
        figures |= result.model_dump(include={"score", "healthy", "kl", "initial_test_score"})
        figures |= result.model_dump(include={"learned", "why_not_learned", "forgetting"})
        figures["test_score"] = result.test_score if state == "complete" else None
        figures["feasible"] = result.healthy and within
    study.write_trial(
        TrialRecord(number=number, state=state, baseline=baseline, params=params, **figures)
    )


def confirm(study, means, winner, tied_with=()):
    reruns = [
        Rerun(
            number=number,
            seeds=[101, 102, 103],
            test_scores=[mean - 0.01, mean, mean + 0.01],
            mean=mean,
            interval=(mean - 0.025, mean + 0.025),
            failure_rate=0.0,
        )
        for number, mean in means.items()
    ]
    for rerun in reruns:
        for seed, score in zip(rerun.seeds, rerun.test_scores, strict=True):
            add_test(study.rerun(f"{rerun.number:03d}-seed{seed}"), score)
    study.write_confirmation(
        Confirmation(reruns=reruns, winner=winner, tied_with=list(tied_with), steps=12)
    )


def varied_trials(count, steps=12):
    """A sweep in which the learning rate decides nearly everything, and high ones are unstable."""
    rng = random.Random(0)
    trials = [
        {"baseline": "conservative", "score": 0.55, "steps": steps},
        {"baseline": "aggressive", "score": 0.62, "steps": steps},
    ]
    for number in range(2, count):
        lr = 10 ** rng.uniform(-6, -3)
        params = {
            "actor.lr": lr,
            "kl.coef": 10 ** rng.uniform(-3, math.log10(0.3)),
            "data.batch_size": rng.choice([16, 32]),
            "reward.clip": rng.choice(RANGES["reward.clip"].choices),
        }
        score = 0.85 - 0.15 * abs(math.log10(lr) + 4.3) + rng.gauss(0, 0.01)
        trial = {"params": params, "score": score, "steps": steps, "rollback": lr > 1.2e-4}
        if lr > 4e-4:
            trial |= {"score": 0.95, "healthy": False, "problems": ["its text is repetitive"]}
        elif lr < 3e-6:
            trial |= {"state": "pruned", "steps": steps // 2}
        elif number == 5:
            trial = {"state": "failed", "params": params}
        trials.append(trial)
    return trials
