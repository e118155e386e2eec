"""Twenty kills at seeded moments, five in each of four sweeps. Takes about eight minutes."""

import random
import time

import pytest

from tests.search import processes
from tests.search.processes import Sweep, finished
from tests.search.support import write_space

TRIALS = 12
MOMENTS = ("starting", "training", "saving", "saving", "ending", "settling", "beginning")


def grows(study, pattern, by=1):
    """A condition that holds once `by` more paths match."""
    before = len(list(study.glob(pattern)))
    return lambda: len(list(study.glob(pattern))) >= before + by


def wait_for(moment, sweep, study, draw):
    """False if the sweep ended first."""
    if moment == "starting":
        until = time.monotonic() + draw.uniform(0.5, 8)
        return sweep.wait_for(lambda: time.monotonic() > until)
    if moment == "beginning":
        return sweep.wait_for(grows(study, "trials/*/trial.json", by=2), every_s=0.001)
    if moment == "settling":  # between a run's result and its trial's record
        return sweep.wait_for(grows(study, "trials/*/result.json"), every_s=0.001)
    began = time.time()

    def fresh(pattern):
        def condition():
            try:
                return any(path.stat().st_mtime > began for path in study.glob(pattern))
            except FileNotFoundError:
                return False

        return condition

    if moment == "training":
        reached = sweep.wait_for(fresh("trials/*/checkpoint/state.json"))
        time.sleep(draw.uniform(0, 0.3))
        return reached
    partial = "checkpoint/.trainer-*.partial" if moment == "saving" else ".model.partial"
    return sweep.wait_for(fresh(f"trials/*/{partial}"), every_s=0.001)


@pytest.mark.parametrize("seed", range(4))
def test_kills_lose_nothing_and_repeat_nothing(tmp_path, seed):
    draw, study = random.Random(seed), tmp_path / "studies" / "space"
    base = {"seed": seed, "steps": 16, "checkpoint.every_steps": 3, "tracking": ["mlflow"]}
    write_space(
        tmp_path,
        base=base,
        trials=TRIALS,
        sampler="tpe",
        baselines=["conservative"],
        resources={"concurrent": 1 + seed % 2},
    )
    results, torn_saves = {}, 0
    for moment in draw.sample(["saving", *draw.sample(MOMENTS, 4)], 5):
        # A save is only cut short if its worker dies too.
        everything = moment in ("saving", "ending") or draw.random() < 0.3
        with Sweep(tmp_path, "space.yaml") as sweep:
            assert wait_for(moment, sweep, study, draw), f"it ended first:\n{sweep.output}"
            sweep.kill(everything)
            assert everything or sweep.survivors() == []
        torn_saves += bool(list(study.glob("trials/**/.*.partial")))
        assert results.items() <= finished(study).items()
        results = finished(study)
        print(f"{moment}, {everything=}: {len(results)} finished, {torn_saves} saves torn")
    with Sweep(tmp_path, "space.yaml") as sweep:
        assert sweep.wait() == 0, sweep.output
        assert sweep.survivors(patience_s=0) == []
    assert torn_saves
    assert results.items() <= finished(study).items()
    assert all(trial.state != "failed" for trial in processes.assert_whole(study, TRIALS))
    processes.assert_mlflow_agrees(study)
