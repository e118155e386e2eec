"""A run that is cut off goes on as if it had not been."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from autotune.config.loading import dump_config
from autotune.run.own_run import OwnRun
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from autotune.verbs.training import run_to_end
from tests.pilot.support import fly, make_learner, open_small, records, small
from trainer.errors import WorkerLost

# The literal table rolls this run back, and the guard undoes its first steps.
EVENTFUL = {
    "table": {"actor__lr": 4e-3, "watchdog__mode": "table"},
    "auto": {"actor__lr": 0.1, "kl__controller": "adaptive", "kl__horizon": 200},
}


class Killed(BaseException):
    """As abrupt as a kill: nothing of ours handles it."""


def eventful(mode, **values):
    return small(steps=16, checkpoint__every_steps=3, **EVENTFUL[mode], **values)


def failing(config, method, call, error):
    """A learner whose `method` does its work and then raises, on that call."""
    learner, calls = make_learner(config), []
    real = getattr(learner, method)

    def wrapped(*args, **kwargs):
        calls.append(real(*args, **kwargs))
        if len(calls) == call:
            raise error
        return calls[-1]

    setattr(learner, method, wrapped)
    return learner


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    flown = {mode: records(fly(eventful(mode), tmp_path_factory.mktemp(mode))) for mode in EVENTFUL}
    assert {"undo", "rollback"} <= {i.action for kept in flown.values() for i in kept[1]}
    return flown


@pytest.mark.parametrize(
    ("mode", "method", "call"),
    [
        ("auto", "update", 2),
        ("auto", "update", 11),
        ("auto", "save", 6),
        ("table", "update", 7),
        ("table", "update", 14),
        ("table", "save", 8),
    ],
)
def test_a_killed_run_resumes_in_another_place_and_ends_the_same(
    unbroken, tmp_path, mode, method, call
):
    config = eventful(mode)
    with pytest.raises(Killed):
        fly(config, tmp_path / "here", failing(config, method, call, Killed()))
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert records(fly(config, tmp_path / "there")) == unbroken[mode]
    assert not (tmp_path / "there" / "checkpoint").exists()


def test_the_command_ends_the_same_after_kill_9(unbroken, tmp_path):
    (tmp_path / "run.yaml").write_text(dump_config(eventful("auto"), tmp_path))
    command = ["train", str(tmp_path / "run.yaml"), "--out", str(tmp_path / "run")]
    folder = RunFolder(tmp_path / "run")
    script = "from autotune.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", script, *command]) as process:
        while len(folder.read_metrics()) < 8 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert records(fly(eventful("auto"), folder.path)) == unbroken["auto"]


def test_checkpoints_go_by_the_clock_and_stay_bounded(tmp_path):
    config = small(checkpoint__every_seconds=1e-9, steps=20, watchdog__snapshots__keep=3)
    with closing(open_small(config, tmp_path)) as run:
        for step in range(1, 20):
            run.advance()
            assert RunFolder(tmp_path).checkpoints.read().step == step
            # The state, the trainer, three snapshots and the best policy.
            assert len(list((tmp_path / "checkpoint").glob("[!.]*"))) <= 6
    assert str(tmp_path) not in (tmp_path / "checkpoint" / "state.json").read_text()


def test_large_snapshots_are_taken_less_often_when_they_cost_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.run.snapshots._TIMED_ABOVE_GB", 0)
    config = small(watchdog__guard__form="early_stop")
    learner = make_learner(config)
    snapshot = learner.snapshot
    learner.snapshot = lambda **how: time.sleep(0.2) or snapshot(**how)
    with closing(open_small(config, tmp_path, learner)) as run:
        for _ in range(3):
            run.advance()
        run.checkpoint()
    assert RunFolder(tmp_path).checkpoints.read().snapshot_every_steps > 2


def test_a_checkpoint_that_does_not_fit_costs_nothing_else(unbroken, tmp_path):
    config = eventful("auto")
    folder = fly(config, tmp_path, failing(config, "save", 5, OSError("No space left on device")))
    assert records(folder)[0] == unbroken["auto"][0]
    assert any("No space left" in incident.message for incident in folder.read_incidents())


def test_a_lost_worker_costs_only_the_steps_since_the_checkpoint(unbroken, tmp_path):
    config = eventful("auto")
    learners = [make_learner(config), failing(config, "update", 9, WorkerLost("rank 1 died"))]
    with closing(OwnRun(config, RunFolder(tmp_path), lambda _: learners.pop())) as run:
        assert [signals.step for signals in iter(run.advance, None)] == list(range(1, 17))
        run.finish()
    metrics, incidents, _, result = records(RunFolder(tmp_path))
    assert (metrics, result) == (unbroken["auto"][0], unbroken["auto"][3])
    assert ["rank 1 died" in i.message for i in incidents if i.rule == "worker_lost"] == [True]


def test_restarts_are_bounded(tmp_path):
    config, built = small(parallel__max_restarts=2), []

    def build(_):
        built.append(failing(config, "update", 1, WorkerLost("rank 1 died")))
        return built[-1]

    with closing(OwnRun(config, RunFolder(tmp_path), build)) as run, pytest.raises(WorkerLost):
        run.advance()
    assert (len(built), RunFolder(tmp_path).read_result().status) == (3, "failed")


def test_a_crash_is_recorded_with_its_reason_and_can_be_resumed(unbroken, tmp_path):
    config = eventful("auto")
    with pytest.raises(ZeroDivisionError):
        fly(config, tmp_path, failing(config, "update", 8, ZeroDivisionError("oops")))
    result = RunFolder(tmp_path).read_result()
    assert (result.status, result.reason) == ("failed", "ZeroDivisionError: oops")
    assert result.steps == RunFolder(tmp_path).last_step() > 0
    assert records(fly(config, tmp_path)) == unbroken["auto"]


def test_a_finished_run_keeps_its_model_and_is_not_run_again(tmp_path):
    from transformers import AutoModelForCausalLM

    config, folder = small(steps=2, checkpoint__save_model=True), RunFolder(tmp_path)
    with closing(open_run(config, folder)) as run:
        assert len(list(iter(run.advance, None))) == 2
        result = run.finish()
    assert AutoModelForCausalLM.from_pretrained(folder.model_path).num_parameters() > 0
    assert "torch" in result.versions
    assert run_to_end(config, folder) == result


def test_a_pruned_run_keeps_its_reason_and_nothing_large(tmp_path):
    with closing(open_small(small(checkpoint__save_model=True), tmp_path)) as run:
        run.advance()
        run.checkpoint()
        result = run.finish(pruned="behind the others")
    assert (result.status, result.reason, result.test_score) == (
        "stopped",
        "behind the others",
        None,
    )
    assert result.score is not None
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_a_run_that_goes_on_from_anothers_checkpoint_equals_one_with_that_schedule(tmp_path):
    for name, seed in (("source", 0), ("target", 1)):
        with closing(open_small(small(seed=seed), tmp_path / name)) as run:
            for _ in range(4):
                run.advance()
            run.checkpoint()
    assert RunFolder(tmp_path / "source").checkpoints.copy_to(
        RunFolder(tmp_path / "target").checkpoints
    )
    config = small(changes=["4:actor.lr=2e-4"])
    forked, whole = (records(fly(config, tmp_path / name)) for name in ("target", "whole"))
    assert (forked[0][5:], forked[3]) == (whole[0][5:], whole[3])
    assert RunFolder(tmp_path / "whole").read_metrics()[-1].lr == 2e-4
