"""Each part of the benchmark, from jobs to its figures."""

import signal
import subprocess
import sys
from dataclasses import replace
from itertools import cycle
from statistics import fmean, median
from typing import Any

from benchmarks.speed.floor import matrix_flops_per_second, step_flops
from benchmarks.speed.jobs import Job, Step
from benchmarks.speed.turns import take_turns
from benchmarks.speed.workloads import Workloads

Figures = dict[str, Any]


def against_peer(job: Job, steps: int) -> Figures:
    rates: list[float] = []
    jobs = [replace(job, tracked=True), replace(job, trainer="trl")]
    runs = take_turns(jobs, steps, lambda: rates.append(matrix_flops_per_second(job.device)))
    figures: Figures = {"steps": steps, "matrix_gflops_per_second": max(rates) / 1e9}
    for one, run in zip(jobs, runs, strict=True):
        own = figures[one.trainer] = summarize(run)
        if job.turns > 1:  # The floor knows only single turns.
            continue
        own["gflop"] = step_flops(job, own["response_tokens"]) / 1e9
        own["times_floor"] = own["step_seconds"] * max(rates) / 1e9 / own["gflop"]
    return figures | _compared(*runs)


def beside_a_busy_core(job: Job, steps: int) -> Figures:
    """One process takes every other step while another program keeps a core busy."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            busy.send_signal(signal.SIGSTOP)
            switch = cycle([signal.SIGCONT, signal.SIGSTOP])
            (run,) = take_turns([job], 2 * steps, lambda: busy.send_signal(next(switch)))
        finally:
            busy.kill()
    alone, beside = summarize(run[::2]), summarize(run[1::2])
    slower = alone["tokens_per_second"] / beside["tokens_per_second"]
    return {"alone": alone, "beside a busy core": beside, "times_slower": slower}


def larger_batch(workloads: Workloads, steps: int) -> Figures:
    large, small = take_turns([workloads.grpo(times=10), workloads.grpo()], steps)
    return {"1x": summarize(small), "10x": summarize(large), **_compared(large, small)}


def two_workers(job: Job, steps: int) -> Figures:
    job = replace(job, threads=1)
    two, one = take_turns([replace(job, workers=2), job], steps)
    return {"1 worker": summarize(one), "2 workers, ddp": summarize(two), **_compared(two, one)}


def sharding(workloads: Workloads, steps: int) -> Figures:
    """Every weight learns and responses are short, so that memory is mostly what FSDP2 divides."""
    job = replace(workloads.lora(), lora_rank=0, n=2, response_tokens=8, threads=1, workers=2)
    (ddp,), (fsdp2,) = (take_turns([replace(job, strategy=s)], steps) for s in ("ddp", "fsdp2"))
    return {"ddp": summarize(ddp), "fsdp2": summarize(fsdp2), **_compared(fsdp2, ddp)}


def summarize(run: list[Step]) -> Figures:
    phases = {name: median(s.phase_seconds[name] for s in run) for name in run[0].phase_seconds}
    if phases:
        phases["other"] = median(step.seconds - sum(step.phase_seconds.values()) for step in run)
    return {
        "tokens_per_second": median(map(_rate, run)),
        "step_seconds": median(step.seconds for step in run),
        "response_tokens": fmean(step.response_tokens for step in run),
        "peak_mb": run[-1].peak_bytes / 1e6,
        "phase_seconds": phases,
    }


def _compared(run: list[Step], baseline: list[Step]) -> Figures:
    ratios = [_rate(one) / _rate(other) for one, other in zip(run, baseline, strict=True)]
    return {
        "speed_ratio": median(map(_rate, run)) / median(map(_rate, baseline)),
        "speed_ratio_range": [min(ratios), max(ratios)],
        "memory_ratio": run[-1].peak_bytes / baseline[-1].peak_bytes,
    }


def _rate(step: Step) -> float:
    return step.response_tokens / step.seconds
