"""What the watchdog adds to a step: runs that take turns in one process, timed in CPU seconds."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from benchmarks.autopilot.cells import Cell
from trainer.build import build_learner

_ARMS = ("off", "auto", "early_stop")
_STEPS = {"arithmetic": 40, "sentiment": 20}


def overhead(task: str, algorithm: str, seeds: range) -> dict[str, dict[str, float]]:
    """Each arm's time as a multiple of `off`'s. `bare` is the trainer with no run around it.

    The first steps also allocate the snapshots, so as many later ones are timed apart.
    """
    spans = {span: dict.fromkeys((*_ARMS, "bare"), 0.0) for span in ("first", "later")}
    for seed in seeds:
        with ExitStack() as stack:
            steps = list(_steppers(task, algorithm, seed, stack).items())
            for step in range(2 * _STEPS[task]):
                seconds = spans["first" if step < _STEPS[task] else "later"]
                # Whoever goes first finds the caches cold, so the turn moves round.
                first = step % len(steps)
                for arm, take_step in steps[first:] + steps[:first]:
                    began = time.process_time()
                    take_step()
                    seconds[arm] += time.process_time() - began
    return {
        span: {arm: round(spent / seconds["off"], 3) for arm, spent in seconds.items()}
        for span, seconds in spans.items()
    }


def _steppers(
    task: str, algorithm: str, seed: int, stack: ExitStack
) -> dict[str, Callable[[], object]]:
    # No scheduled validation falls in the timed steps. One that the watchdog asks for is charged.
    unvalidated = (("steps", 1000), ("eval.every_steps", 1000))
    steppers = {}
    for arm in _ARMS:
        config = Cell(task, algorithm, "tuned", arm, seed, unvalidated).config()
        folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        steppers[arm] = stack.enter_context(closing(open_run(config, folder))).advance
    learner = stack.enter_context(closing(build_learner(config)))
    steppers["bare"] = lambda: learner.update(learner.collect())
    return steppers
