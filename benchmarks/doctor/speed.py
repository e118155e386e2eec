"""Times the whole command, start-up included, on generated logs."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_RAY = "\x1b[36m(TaskRunner pid=4242)\x1b[0m "


def _metrics(step: int, rng: random.Random) -> dict[str, float]:
    return {
        "reward": 0.7 - 0.5 / (1 + step / 50) + rng.gauss(0, 0.03),
        "kl": rng.uniform(0.04, 0.05),
        "entropy": rng.uniform(0.3, 0.35),
        "loss": rng.gauss(0, 0.01),
        "grad_norm": rng.uniform(0.5, 1),
        "length": rng.uniform(300, 330),
    }


def _verl(step: int, rng: random.Random) -> str:
    names = ("critic/score/mean", "actor/kl_loss", "actor/entropy", "actor/pg_loss")
    names += ("actor/grad_norm", "response_length/mean")
    pairs = [*zip(names, _metrics(step, rng).values(), strict=True)]
    pairs += [(f"timing_s/part_{index}", rng.random()) for index in range(40)]
    line = " - ".join(f"{key}:np.float64({value})" for key, value in pairs)
    chatter = f"{_RAY}[response] Let us think step by step. She buys {step} apples a day.\n" * 10
    return f"{chatter}{_RAY}step:{step} - {line}\n"


def _trl(step: int, rng: random.Random) -> str:
    values = _metrics(step, rng) | {
        f"rewards/part_{index}/mean": rng.random() for index in range(8)
    }
    bar = f"\r 10%|█         | {step}/999999 [00:18<12:32,  3.86s/it]"
    return f"{bar}\r{' ' * 50}\r{values | {'epoch': step / 1000}}\n"


def _csv(step: int, rng: random.Random) -> str:
    values = _metrics(step, rng)
    row = ",".join([str(step), *(f"{value:.6f}" for value in values.values())]) + "\n"
    return ",".join(["step", *values]) + "\n" + row if step == 1 else row


def _state(step: int, rng: random.Random) -> str:
    record = json.dumps(_metrics(step, rng) | {"step": step}, indent=2)
    return ('{"log_history": [' if step == 1 else ",") + record


WRITERS = {"verl console": _verl, "TRL console": _trl, "trainer_state": _state, "narrow CSV": _csv}


def measure(name: str, megabytes: int, repeats: int) -> dict[str, float]:
    """The best of `repeats` runs."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        with path.open("w", newline="") as stream:
            stream.writelines(_text(name, megabytes * 10**6))
        return min((_run(path) for _ in range(repeats)), key=lambda run: run["seconds"])


def _text(name: str, size: int) -> Iterator[str]:
    rng, step = random.Random(0), 0
    while size > 0:
        step += 1
        text = WRITERS[name](step, rng)
        size -= len(text)
        yield text


def _run(path: Path) -> dict[str, float]:
    program = Path(sys.executable).with_name("autotune")
    began = time.perf_counter()
    with subprocess.Popen([program, "doctor", path, "--json"], stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return {
        "records": answer["records"],
        "seconds": round(time.perf_counter() - began, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_megabytes": round(usage.ru_maxrss / 1024),
    }
