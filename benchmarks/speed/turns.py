"""Running jobs in processes of their own, a step each in turn, so that all meet the same noise."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks.speed.jobs import Job, Step

ROOT = Path(__file__).parents[2]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


def take_turns(
    jobs: Sequence[Job], steps: int, between: Callable[[], object] = lambda: None
) -> list[list[Step]]:
    """The timed steps of each job. Each first takes one that is not counted."""
    with ExitStack() as stack:
        runners = [stack.enter_context(_running(job)) for job in jobs]
        for step in runners:
            step()
        rounds = []
        for _ in range(steps):
            rounds.append([step() for step in runners])
            between()
    return [list(own) for own in zip(*rounds, strict=True)]


@contextmanager
def _running(job: Job) -> Iterator[Callable[[], Step]]:
    python, module = (sys.executable, "ours") if job.trainer == "ours" else (PEERS_PYTHON, "peer")
    environment = os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [python, "-m", f"benchmarks.speed.{module}"],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            bufsize=1,
        ) as process,
    ):

        def step() -> Step:
            assert process.stdout
            print(file=process.stdin)
            if line := process.stdout.readline():
                return Step(**json.loads(line))
            log.seek(0)
            raise SystemExit(f"{log.read()[-4000:]}\nThe {job.trainer} run ended early, as above.")

        print(json.dumps(asdict(job)), file=process.stdin)
        yield step
