"""Folders that a release wrote are read, reported, exported, extended and resumed."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import autotune
from autotune.cluster.connection import ray_cluster
from autotune.config.upgrades import RETIRED
from tests.compat.surface import cli
from tests.search.processes import assert_mlflow_agrees, assert_whole

SENTENCES = {"answer", "standing", "reason", "problems"}
"""Fields for people, whose wording is free to change."""


def read(path):
    text = Path(path).read_text()
    return (
        list(map(json.loads, text.splitlines()))
        if str(path).endswith(".jsonl")
        else json.loads(text)
    )


def printed(old, command):
    lines = read(old / "printed.json")
    return {line: text for line, text in lines.items() if line.startswith(command)}.items()


def fields(*records):
    return {name for record in records for name in record}


def assert_holds(now, then, where):
    """`now` has every field of `then`, with the same value."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), where
        for name in then.keys() - SENTENCES:
            assert_holds(now[name], then[name], f"{where}.{name}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert now == then, where


def assert_went_on(name, old, steps):
    """Returns the checkpoint's step. The records up to it are untouched, and none repeats."""
    before, after = read(old / name / "metrics.jsonl"), read(f"{name}/metrics.jsonl")
    assert 0 < before[-1]["step"] < steps and after[: len(before)] == before
    assert [row["step"] for row in after] == list(range(steps + 1))
    return before[-1]["step"]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


@pytest.fixture(scope="module")
def ray():
    """One start for all the sweeps."""
    with ray_cluster():
        yield


def test_status_and_report_read_every_folder_and_change_none(old):
    for line, then in printed(old, "status"):
        name = line.split()[1]
        assert_holds(json.loads(cli(*line.split())), json.loads(then), name)
        cli("status", name)
        cli("report", name, "-o", f"{name}.html")
        assert name in Path(f"{name}.html").read_text()
        assert contents(Path(name)) == contents(old / name)


def test_the_api_reads_a_study(old):
    study = autotune.load_study("finished-study")
    then = json.loads(read(old / "printed.json")["status finished-study --json"])
    assert study.best.number == study.confirmation.winner == then["best"]["number"]
    assert list(study.frame().score) == [trial["score"] for trial in then["trials"]]
    assert list(study.metrics(study.best.number).index) == list(range(9))


def test_the_doctor_keeps_its_fields(old):
    for line, text in printed(old, "doctor"):
        then, now = json.loads(text), json.loads(cli(*line.split(), codes=(0, 3)))
        assert then.keys() <= now.keys() and now["records"] == then["records"]
        assert fields(*then["keys"]) <= fields(*now["keys"])


def test_exports_say_all_that_they_did(old):
    for line, then in printed(old, "export"):
        lost = set(then.splitlines()) - set(cli(*line.split()).splitlines())
        retired = {key.rpartition(".")[2] for key in RETIRED}
        assert {text.split(":")[0].strip() for text in lost} <= retired, line
    cli("export", "finished-study", "--to", "model", "-o", "weights")
    assert AutoModelForCausalLM.from_pretrained("weights").num_parameters()


def test_a_winning_config_still_trains(old):
    result = autotune.train("finished-study/best.yaml", {"tracking": []}, out="again")
    assert (result.status, result.steps) == ("completed", 8)


def test_a_finished_run_is_not_run_again(old):
    result = autotune.train("finished-run.yaml", out="finished-run")
    assert_holds(result.model_dump(mode="json"), read(old / "finished-run/result.json"), "result")


def test_an_interrupted_run_resumes(old):
    state = read("stopped-run/checkpoint/state.json")
    assert state["snapshots"] and state["pilot"]
    result = autotune.train("stopped-run.yaml", out="stopped-run")
    step = assert_went_on("stopped-run", old, 24)
    now, unbroken = read("stopped-run/metrics.jsonl"), read(old / "finished-run/metrics.jsonl")
    # The guard had lowered the learning rate, and the weights had moved.
    assert now[step + 1]["lr"] < read("stopped-run.yaml")["actor.lr"] / 2
    assert now[step + 1]["kl"] == pytest.approx(unbroken[step + 1]["kl"], rel=0.5)
    acted = [i for i in read(old / "stopped-run/incidents.jsonl") if i["action"] != "note"]
    assert result.status == "completed" and result.interventions >= len(acted) > 0
    assert fields(*unbroken[step + 1 :]) <= fields(*now[step + 1 :])
    assert fields(read(old / "finished-run/result.json")) <= fields(read("stopped-run/result.json"))
    for name in ("incidents.jsonl", "samples.jsonl"):
        then, new = read(old / "stopped-run" / name), read(f"stopped-run/{name}")
        assert new[: len(then)] == then and fields(then[-1]) <= fields(new[-1])


def test_a_run_that_was_given_no_folder_finds_its_own_again(old):
    (nameless,) = Path("studies").iterdir()
    autotune.train("stopped-run.yaml")
    assert list(Path("studies").iterdir()) == [nameless]
    assert_went_on(nameless, old, 24)


def test_a_resumed_run_rolls_back_to_a_snapshot_of_the_release(old):
    snapshots = read("stopped-table-run/checkpoint/state.json")["snapshots"]
    cli("train", "stopped-table-run.yaml", "--out", "stopped-table-run")
    step = assert_went_on("stopped-table-run", old, read("stopped-table-run/result.json")["steps"])
    incidents = read("stopped-table-run/incidents.jsonl")
    first = next(i for i in incidents if i["action"] == "rollback" and i["step"] > step)
    assert first["restored_to"] in snapshots


def test_an_outside_trainer_goes_on_from_its_checkpoint(old):
    result = autotune.train("stopped-command-run.yaml", out="stopped-command-run")
    assert (result.status, result.steps, result.healthy) == ("completed", 30, True)
    launch = read("stopped-command-run/trainer/2/launch.json")
    assert launch["resume"].endswith("global_step_10")


def test_an_interrupted_study_resumes(old, ray):
    study = autotune.sweep("stopped-study.yaml", study="stopped-study")
    assert study.trials == assert_whole(study.path, 3) and study.best
    assert_went_on("stopped-study/trials/001", old, 24)
    first = "stopped-study/trials/000"
    assert read(f"{first}/result.json") == read(old / first / "result.json")


def test_a_finished_study_is_extended_and_confirmed_again(old, ray):
    before = autotune.load_study("finished-study").trials
    cli("sweep", "finished-study.yaml", "--study", "finished-study", "--trials", 7, "--confirm")
    study = Path("finished-study")
    for then, now in zip(before, assert_whole(study, 7), strict=False):
        assert (now.state, now.params, now.score) == (then.state, then.params, then.score)
    assert_mlflow_agrees(study.absolute())
    for name in ("study.json", "spent.json", "confirmation.json"):
        assert fields(read(old / study / name)) <= fields(read(study / name))
    assert fields(read(old / study / "trials/000/trial.json")) <= fields(
        read(study / "trials/006/trial.json")
    )
