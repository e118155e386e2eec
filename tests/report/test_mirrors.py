import math
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from autotune.report import mirrors
from autotune.report.mirrors import mirroring
from autotune.report.mirrors.mlflow_database import database_path, database_uri
from autotune.report.mirrors.to_mlflow import MlflowMirror
from autotune.report.overview import read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Range
from tests.report.folders import add_trial, make_run, make_study, signals
from trainer.signals import Signals


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """A study that was mirrored as a sweep does it, in a folder whose name troubles a URI."""
    study = StudyFolder(tmp_path_factory.mktemp("mirrored") / "a b%20?#é")
    with mirroring(study, ["mlflow"]):
        trials = [{"baseline": "conservative", "score": 0.5}, {"rollback": True}]
        make_study(study.path, [*trials, {"state": "failed"}])
    return study


@pytest.fixture
def database(mirrored):
    """Gives a folder an existing database, since making one takes seconds."""
    return lambda folder: shutil.copy(database_path(mirrored), database_path(folder))


def sync(folder, last=False):
    MlflowMirror(folder).sync(read_overview(folder), last=last)


def runs_of(folder, experiment, uri=None):
    client = MlflowClient(uri or database_uri(folder))
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    runs = {run.info.run_name: run for run in found}
    assert len(runs) == len(found)
    return client, runs


def history(client, run, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def rewards(run):
    return [(row.step, row.reward) for row in run.read_metrics() if row.reward is not None]


def artifacts(client, run):
    return {artifact.path for artifact in client.list_artifacts(run.info.run_id)}


def test_a_parent_and_a_child_for_each_trial(mirrored):
    client, runs = runs_of(mirrored, "study")
    parent, best = runs.pop("study"), runs["trial-001"]
    assert sorted(runs) == ["trial-000-conservative", "trial-001", "trial-002"]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert (parent.data.tags["best_trial"], parent.info.status) == ("1", "FINISHED")
    assert artifacts(client, parent) == {"best.yaml", "report.html"}
    assert artifacts(client, best) == {"config.yaml", "incidents.jsonl"}
    assert float(best.data.params["actor.lr"]) == 3e-5
    assert best.data.metrics["test_score"] == pytest.approx(0.79)
    tags = {"healthy": "true", "best": "true", "incidents": "collapse ×1"}
    assert tags.items() <= best.data.tags.items()
    assert history(client, best, "reward") == rewards(mirrored.run(1))
    failed = runs["trial-002"]
    assert (failed.info.status, failed.data.tags["reason"]) == ("FAILED", "out of memory")


def test_a_moved_folder_keeps_its_runs_and_artifacts_and_can_grow(mirrored, tmp_path):
    moved = StudyFolder(shutil.copytree(mirrored.path, tmp_path / "moved"))
    before = runs_of(moved, "study")[1]
    add_trial(moved, 3, score=0.9)
    sync(moved)
    client, after = runs_of(moved, "study")
    assert all(after[name].info.run_id == run.info.run_id for name, run in before.items())
    assert all(run.info.artifact_uri.startswith(moved.path.as_uri()) for run in after.values())
    assert "report.html" in artifacts(client, after["study"])
    assert [after[name].data.tags["best"] for name in ("trial-001", "trial-003")] == [
        "false",
        "true",
    ]
    assert history(client, after["trial-001"], "reward") == rewards(moved.run(1))
    assert len(history(client, after["trial-001"], "test_score")) == 1


def test_runs_that_an_earlier_release_mirrored_to_their_end_are_kept(mirrored, tmp_path):
    old = StudyFolder(shutil.copytree(mirrored.path, tmp_path / "old"))
    client, before = runs_of(old, "study")
    for run in before.values():
        client.set_tag(run.info.run_id, "autotune.folder", f"{run.data.tags['autotune.folder']}-ab")
        for tag in {"autotune.sent", "autotune.marker"} & run.data.tags.keys():
            client.delete_tag(run.info.run_id, tag)
    sync(old)
    after = runs_of(old, "study")[1]
    assert {n: r.info.run_id for n, r in after.items()} == {
        n: r.info.run_id for n, r in before.items()
    }
    assert history(client, after["trial-001"], "reward") == rewards(old.run(1))


def test_no_step_is_recorded_twice_across_resumes(database, tmp_path):
    run = make_run(tmp_path / "run", steps=8, ended=False)
    database(run)
    sync(run)
    first = runs_of(run, "run")[1]["run"].info.run_id
    run.append_metrics(signals(9, 12, kl=math.nan))
    sync(run)
    assert runs_of(run, "run")[1]["run"].info.run_id == first
    run.cut_back(5)
    for step in range(6, 13):
        run.append_metrics(signals(step, 12))
    sync(run)
    client, runs = runs_of(run, "run")
    assert history(client, runs["run"], "reward") == rewards(run)


def test_a_writer_that_dies_between_batches_leaves_no_stale_step(database, tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", steps=100, ended=False)
    database(run)
    log_batch, batches = SqlAlchemyStore.log_batch, []

    def dying(store, run_id, metrics=(), **others):
        batches.extend([1] * bool(metrics))
        if len(batches) == 2:
            raise SystemExit
        log_batch(store, run_id, metrics, **others)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SqlAlchemyStore, "log_batch", dying)
        sync(run)
    run.cut_back(4)
    sync(run)
    client, runs = runs_of(run, "run")
    assert history(client, runs["run"], "reward") == rewards(run)


def test_the_tracking_uri_is_honoured(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = RunFolder(tmp_path)
    database(shared)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(shared))
    trial = {"params": {"mean@1": 2}, "config": {"notify": {"webhook": "http://127.0.0.1/s3cret"}}}
    ranges = {"mean@1": Range(low=1, high=3)}
    study = make_study(tmp_path / "s", [trial], name="team", parameters=ranges)
    sync(study)
    params = runs_of(shared, "team")[1]["trial-000"].data.params
    assert params["mean_1"] == "2"
    assert "s3cret" not in str(params)
    assert not database_path(study).exists()


def test_a_deleted_experiment_stays_deleted_and_an_id_is_honoured(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = RunFolder(tmp_path)
    database(shared)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri(shared))
    client, run = MlflowClient(database_uri(shared)), make_run(tmp_path / "run")
    client.delete_experiment(deleted := client.create_experiment("run"))
    sync(run)
    assert list(runs_of(shared, "run-2")[1]) == ["run"]
    for wanted in (deleted, "999"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", wanted)
        with pytest.raises(MlflowException, match=wanted):
            sync(run)
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("team"))
    sync(run)
    assert list(runs_of(shared, "team")[1]) == ["run"]


def test_components_and_validation_sets_have_curves(database, tmp_path):
    run = make_run(tmp_path / "run", steps=2, ended=False)
    database(run)
    named = {"reward/format": 0.5, "score/gsm8k/..": 0.25, "pass@4": 0.75}
    run.append_metrics(replace(signals(3, 3), named=named))
    sync(run)
    logged = runs_of(run, "run")[1]["run"].data.metrics
    assert [logged[k] for k in ("reward/format", "score/gsm8k/_.", "pass_at_4")] == [
        0.5,
        0.25,
        0.75,
    ]


def test_a_long_run_is_thinned_and_keeps_its_incidents_and_validations(database, tmp_path):
    run = make_run(tmp_path / "run", steps=0, ended=False)
    database(run)
    for step in range(1, 6001):
        reward = {4321: 99.0, 5431: math.nan}.get(step, step % 7 / 10)
        if reward == 99:
            run.append_incident(Incident(step=step, rule="collapse", action="note", message="."))
        run.append_metrics(Signals(step, reward=reward, score=0.5 if step % 1500 == 7 else None))
        if step % 2000 == 0:
            sync(run)
    client, runs = runs_of(run, "run")
    sent = dict(history(client, runs["run"], "reward"))
    assert {*range(1, 1001), *range(8, 6001, 8)} <= sent.keys() and len(sent) < 2300
    assert sent[4321] == 99 and math.isnan(sent[5431])
    assert {7, 1507, 3007, 4507} <= dict(history(client, runs["run"], "score")).keys()


def test_a_tracker_that_never_answers_does_not_hold_the_run(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(mirrors, "_FINISH_REMOTE_S", 0.1)
        silent.settimeout(120)
        run = make_run(tmp_path)
        with mirroring(run, ["mlflow"]):
            connection, _ = silent.accept()
        with connection:
            connection.settimeout(10)
            # The connection ends, so the writer is gone.
            assert b"mlflow" in b"".join(iter(lambda: connection.recv(4096), b""))
    assert "is behind" in capsys.readouterr().out
    assert run.read_result().healthy


def test_ui_catches_up_serves_on_loopback_and_leaves_nothing_running(mirrored, tmp_path):
    moved = StudyFolder(shutil.copytree(mirrored.path, tmp_path / "moved"))
    add_trial(moved, 3, config={"seed": 77})
    command = [Path(sys.executable).with_name("autotune"), "ui", moved.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            address = next(line for line in ui.stdout if line.startswith("http")).split("#")[0]
            family = psutil.Process(ui.pid).children(recursive=True)
            assert {c.laddr.ip for each in family for c in each.net_connections()} == {"127.0.0.1"}
            asked = {"run_uuid": runs_of(moved, "study")[1]["trial-003"].info.run_id}
            asked["path"] = "config.yaml"
            reply = httpx.get(f"{address}get-artifact", params=asked, timeout=60, trust_env=False)
            assert "seed: 77" in reply.text
        finally:
            ui.terminate()
    assert ui.returncode == 143
    assert psutil.wait_procs(family, timeout=30)[1] == []


def test_a_damaged_database_is_set_aside_and_rebuilt(tmp_path):
    run = make_run(tmp_path / "run")
    database_path(run).write_bytes(b"not a database" * 100)
    sync(run)
    client, runs = runs_of(run, "run")
    assert history(client, runs["run"], "reward") == rewards(run)
    assert (run.path / "mlflow.damaged").exists()


def test_the_run_itself_never_imports_a_tracker(tmp_path):
    code = (
        "import sys, pathlib; from autotune.report import live, mirrors, quiet, summary\n"
        "from autotune.store.run_folder import RunFolder\n"
        "with mirrors.mirroring(RunFolder(pathlib.Path()), []): pass\n"
        "assert not {'mlflow', 'wandb', 'optuna'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


def test_wandb_offline_follows_a_trial_and_sends_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_TAGS", "mine,ours")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    from autotune.report.mirrors.to_wandb import WandbMirror

    study = make_study(tmp_path / "s", [{"state": "running"}])
    mirror = WandbMirror(study)
    mirror.sync(read_overview(study), last=False)
    study.run(0).append_metrics(signals(13, 13))
    study.write_trial(study.read_trials()[0].model_copy(update={"state": "complete"}))
    mirror.sync(read_overview(study), last=True)
    WandbMirror(study).sync(read_overview(study), last=True)
    [sent] = study.path.glob("wandb/offline-run-*/*.wandb")
    records = wandb_records(sent)
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.display_name, run.run_group) == ("trial-000", "study")
    *kept, _outcome = [record.run for record in records if record.HasField("run")][-1].tags
    assert kept == ["mine", "ours"]
    assert "actor.lr" in {item.key for item in run.config.update}
    rows = [record.history for record in records if record.HasField("history")]
    logged = [
        (row.step.num, float(item.value_json))
        for row in rows
        for item in row.item
        if "reward" in (item.key, *item.nested_key)
    ]
    assert logged == rewards(study.run(0))


def wandb_records(path: Path):
    """W&B's offline file: after a 7-byte header, LevelDB's log format in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    return records
