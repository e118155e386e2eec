"""Runs `autotune sweep` as a user does, disturbs it, and checks what it leaves."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil
from optuna.storages.journal import JournalFileBackend, JournalStorage

from autotune.store.study_folder import StudyFolder

AUTOTUNE = Path(sys.executable).with_name("autotune")
PATIENCE_S = 400
OPTUNA_STATES = {"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"}


class Sweep:
    """One start of the command. Leaving the block ends whatever it started."""

    def __init__(self, cwd, *arguments, env=None):
        self._log = cwd / "terminal.txt"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [AUTOTUNE, "sweep", *map(str, arguments)],
                cwd=cwd,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.family = set()
        self._looked = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(everything=True)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition, every_s=0.02):
        """False if the sweep ended first."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.process.poll() is not None:
                return False
            assert time.monotonic() < deadline, self.output
            if time.monotonic() - self._looked > 0.5:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.family |= set(self.process.children(recursive=True))
                self._looked = time.monotonic()
            time.sleep(every_s)
        return True

    def wait(self):
        self.wait_for(lambda: False)
        return self.process.returncode

    def kill(self, everything=False):
        """`everything` is a power cut: the workers die in mid-stride, and so does the janitor."""
        family = sorted(self.family, key=lambda process: -process.pid) if everything else []
        for process in [*family, self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def survivors(self, patience_s=20):
        deadline = time.monotonic() + patience_s
        while (alive := list(filter(is_alive, self.family))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def steps_taken(path, number):
    return max(
        (signals.step for signals in StudyFolder(path).run(number).read_metrics()), default=0
    )


def holder(path, number):
    """The process that is running a trial."""
    text = (StudyFolder(path).run(number).path / ".holder").read_text()
    return psutil.Process(int(text.split()[1]))


def finished(path):
    """Each result that has been written, with the time of writing, which a rerun would change."""
    return {
        result.parent.name: (result.read_text(), result.stat().st_mtime_ns)
        for result in path.glob("trials/*/result.json")
    }


def optuna_study(path):
    storage = JournalStorage(JournalFileBackend(str(StudyFolder(path).journal_path)))
    return optuna.load_study(study_name=None, storage=storage)


def assert_whole(path, count):
    """Exactly `count` trials, each step once, and the same story in Optuna's journal."""
    folder = StudyFolder(path)
    trials = folder.read_trials()
    assert [trial.number for trial in trials] == list(range(count))
    assert len(list(path.glob("trials/*"))) == count
    assert not list(path.glob("trials/*/checkpoint"))
    for trial, theirs in zip(trials, optuna_study(path).trials, strict=True):
        assert theirs.state.name == OPTUNA_STATES[trial.state]
        if trial.state != "failed":
            steps = [signals.step for signals in folder.run(trial.number).read_metrics()]
            assert steps == list(range(trial.steps + 1))
            assert theirs.values[0] == trial.score == folder.run(trial.number).read_result().score
        if not trial.baseline:
            assert theirs.params["actor.lr"] == trial.params["actor.lr"]
    return trials


def assert_mlflow_agrees(path):
    from mlflow import MlflowClient

    folder, client = StudyFolder(path), MlflowClient(f"sqlite:///{path / 'mlflow.db'}")
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run is not parent]
    children.sort(key=lambda run: int(run.data.tags["trial"]))
    for trial, run in zip(folder.read_trials(), children, strict=True):
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.tags["state"] == trial.state
        assert float(run.data.params["actor.lr"]) == trial.params["actor.lr"]
        history = client.get_metric_history(run.info.run_id, "reward")
        recorded = folder.run(trial.number).read_metrics()
        assert sorted((point.step, point.value) for point in history) == [
            (signals.step, signals.reward) for signals in recorded if signals.reward is not None
        ]
