"""Runs a job on this project's trainer, as `autotune train watchdog.mode=off` does."""

import json
import tempfile
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

from autotune.cluster.connection import ray_cluster
from autotune.config.loading import load_run_config
from autotune.config.run_config import RunConfig
from autotune.report.mirrors import mirroring
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from benchmarks.speed import reward
from benchmarks.speed.jobs import KL_COEF, LEARNING_RATE, Job
from benchmarks.speed.meter import Meter
from trainer.episodes.stage import Stage
from trainer.models.policy import Policy
from trainer.step.gradients import Gradients
from trainer.step.models import Models
from trainer.step.optimizer import Optimizer
from trainer.step.rollout import Rollouts
from trainer.step.update import Updater


def configure(job: Job, folder: Path) -> RunConfig:
    splits = {"train": job.prompts, "val": ["Held out, and never"], "test": ["evaluated"]}
    for split, prompts in splits.items():
        lines = [json.dumps({"prompt": prompt}) + "\n" for prompt in prompts]
        (folder / f"{split}.jsonl").write_text("".join(lines))
    settings = {f"data.{split}": str(folder / f"{split}.jsonl") for split in splits} | {
        "algorithm": job.algorithm,
        "workers": job.workers,
        "strategy": job.strategy,
        "model.path": job.model,
        "model.device": job.device,
        "model.lora_rank": job.lora_rank,
        "data.batch_size": len(job.prompts),
        "data.chat_template": job.turns > 1,
        "rollout.n": job.n,
        "rollout.max_response_tokens": job.response_tokens,
        "actor.lr": LEARNING_RATE,
        "kl.coef": KL_COEF,
        "watchdog.mode": "off",
        "steps": 1000,
    }
    if job.turns > 1:
        settings |= {"rollout.tools": f"{reward.__file__}:multiply", "rollout.max_turns": job.turns}
    if not job.tracked:
        settings["tracking"] = []
    if job.algorithm == "ppo":
        settings |= {"reward.model": job.reward_model, "critic.path": job.reward_model}
        settings |= {"critic.lr": LEARNING_RATE, "kl.placement": "reward"}
    else:
        settings |= {"reward.function": f"{reward.__file__}:arbitrary", "kl.placement": "loss"}
    return load_run_config(None, settings)


def main() -> None:
    meter = Meter()
    job = meter.job
    meter.time(Policy, "sample", "sampling")
    meter.time(Stage, "ask", "tools")
    meter.time(Updater, "measure_kl", "update KL")
    meter.time(Models, "logprobs", "reference")
    meter.time(Models, "values", "scoring")
    meter.time(Rollouts, "score", "scoring")
    meter.time(Gradients, "accumulate", "gradients")
    meter.time(Optimizer, "step", "optimizer")
    cluster = ray_cluster(cpus=job.workers * job.threads) if job.workers > 1 else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        config, folder = configure(job, Path(scratch)), RunFolder(Path(scratch, "run"))
        stack.enter_context(mirroring(folder, config.tracking))
        stack.enter_context(cluster)
        run = stack.enter_context(closing(open_run(config, folder)))
        while meter.start_step():
            signals = run.advance()
            if not signals or not signals.grad_norm or not signals.response_tokens:
                raise RuntimeError(f"The step made no update, so its time means nothing: {signals}")
            if job.turns > 1 and (signals.tool_calls or 0) < 1:
                raise RuntimeError(f"The model hardly calls its tool: {signals}")
            meter.response_tokens = round(signals.response_tokens * len(job.prompts) * job.n)
            meter.end_step()


if __name__ == "__main__":
    main()
