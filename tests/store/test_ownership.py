"""Nothing of the user's is replaced or deleted, and damage to what is ours is noticed."""

import json
import os
import random
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file

import autotune
from autotune.store.ownership import write_folder
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from tests.compat.surface import cli
from tests.search.support import write_space
from tests.store.support import SMALL, stop_at
from trainer.data.folders import new_folder
from trainer.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
TRAIN = ["train", *(f"{key}={json.dumps(value)}" for key, value in SMALL.items())]
ANY = (0, 1, 2, 3)


def put(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(f"the user's {name}\n")
    return list(names)


def intact(names):
    return all(Path(name).read_text() == f"the user's {Path(name)}\n" for name in names)


@pytest.mark.parametrize(
    "theirs", [["checkpoint/weights.pt"], ["run.log", "model/config.json", "config.yaml"]]
)
def test_a_run_is_refused_a_folder_where_a_name_of_ours_is_taken(theirs, capsys):
    names = put(*(f"proj/{name}" for name in theirs))
    cli(*TRAIN, "--out", "proj", codes=(2,))
    assert theirs[0].partition("/")[0] in capsys.readouterr().err
    assert intact(names) and len(list(Path("proj").iterdir())) == len(theirs)


def test_a_sweep_is_refused_beside_the_users_best_yaml_and_database(tmp_path, capsys):
    names = put("best.yaml", "mlflow.db")
    cli("sweep", write_space(tmp_path), "--study", ".", codes=(2,))
    assert "best.yaml, mlflow.db" in capsys.readouterr().err and intact(names)


def test_a_name_that_is_taken_while_a_run_is_stopped_is_not_ours():
    stop_at(2, "run")
    names = put("run/model/config.json")
    with pytest.raises(InputError, match="holds model, which autotune did not write"):
        autotune.train(None, SMALL, out="run")
    assert intact(names)


def test_an_export_or_a_report_replaces_only_an_earlier_one():
    cli(*TRAIN, "--out", "run")
    names = put("mydata.csv", "index.html")
    cli("export", "run", "--to", "verl", "-o", "mydata.csv", codes=(2,))
    cli("report", "run", "-o", "index.html", codes=(2,))
    assert intact(names)
    for target in ("verl", "trl", "autotune", "verl"):
        cli("export", "run", "--to", target, "-o", "out.txt")
        assert Path("out.txt").read_text() == cli("export", "run", "--to", target)
    Path("out.txt").write_text(Path("out.txt").read_text() + "trainer.nnodes=4\n")
    cli("export", "run", "--to", "verl", "-o", "out.txt", codes=(2,))
    cli("report", "run", "-o", "run.html")
    cli("doctor", "run", "-o", "run.html", codes=(0, 3))


@pytest.mark.parametrize("seed", range(3))
def test_foreign_files_survive_every_command_that_writes(seed, tmp_path):
    """Even seeds use only harmless names at first, so that there is work to scatter more into."""
    draw, theirs = random.Random(seed), []
    ours = [*RunFolder(Path()).names(), *StudyFolder(Path()).names(), "config.json", "state.json"]
    harmless = ["notes.txt", "slurm-7.out", "code/train.py", "trainer-9/x.pt", "snapshot-7/x.pt"]

    def scatter(names, count):
        for root in ("run", "study", "out"):
            Path(root).mkdir(exist_ok=True)
            folders = [Path(root), *sorted(p for p in Path(root).rglob("*") if p.is_dir())]
            for folder in folders:
                for name in draw.sample(names, count):
                    path = folder / name
                    if not path.exists() and not any(map(Path.is_file, path.parents)):
                        theirs.extend(put(path))

    space = write_space(tmp_path, base=SMALL, keep_models=1, confirmation={"top": 1})
    Path("pairs.jsonl").write_text(
        "".join(
            f'{{"prompt": "{n}+1=", "chosen": "{n + 1}", "rejected": "0"}}\n' for n in range(40)
        )
    )
    scatter(harmless + ours * (seed % 2), 2)
    if seed % 2 == 0:
        stop_at(2, "run")
    for trials in (2, 4):
        codes = ANY if seed else (0,)
        scatter(harmless + ours * (seed > 0 and trials > 2), 2)
        cli(*TRAIN, "--out", "run", codes=codes)
        cli("sweep", space, "--study", "study", "--trials", trials, codes=codes)
    for target in draw.sample(theirs, 3):
        cli("export", "study", "--to", "verl", "-o", target, codes=(2,))
        cli("report", "run", "-o", target, codes=(2,))
        cli("doctor", "run", "-o", target, codes=(2,))
    cli("export", "run", "--to", "model", "-o", "out", codes=(2,))
    cli("data", "prepare", "pairs.jsonl", "-o", "out", codes=(2,))
    cli("reward", "train", "pairs.jsonl", "--model", "run/model", "-o", "out", codes=(2,))
    theirs += put("search_space.yaml", "theirs/config.yaml", "theirs/mlflow.db")
    cli("init", codes=(2,))
    cli("ui", "theirs", codes=(2,))
    assert len(theirs) > 10 and intact(theirs)


def test_zeroed_bytes_in_a_checkpoint_are_noticed():
    folder = stop_at(3, "run")
    (shard,) = folder.path.glob("checkpoint/trainer-*/*.safetensors")
    data = shard.read_bytes()
    shard.write_bytes(data[:-500_000] + bytes(400_000) + data[-100_000:])
    with pytest.raises(InputError, match=f"{shard} is damaged.*to start again"):
        autotune.train(None, SMALL, out="run")
    shard.write_bytes(data)
    assert autotune.train(None, SMALL, out="run").steps == 4


def test_a_damaged_record_is_named_and_the_rest_is_shown_and_mended(tmp_path, caplog):
    space = write_space(tmp_path, base=SMALL, trials=3, scheduler="none")
    before = autotune.sweep(space, study="study").trials
    Path("study/trials/000/trial.json").write_text("")
    Path("study/trials/001/result.json").write_text("")
    with Path("study/trials/002/metrics.jsonl").open("a") as file:
        file.write("\0\0\0\n")
    trials = json.loads(cli("status", "study", "--json"))["trials"]
    assert [trial["score"] for trial in trials] == [None, before[1].score, before[2].score]
    cli("report", "study")
    for name in ("000/trial.json", "001/result.json", "002/metrics.jsonl"):
        assert f"{name} is damaged" in caplog.text
    mended = autotune.sweep(space, study="study").trials
    assert [(t.params, t.score) for t in mended] == [(t.params, t.score) for t in before]


def test_saved_and_exported_weights_follow_the_umask(request):
    def save(folder):
        save_file({"weight": numpy.ones(1)}, folder / "model.safetensors")

    before = os.umask(0o027)
    request.addfinalizer(lambda: os.umask(before))
    write_folder(Path("saved"), save)
    with new_folder(Path("exported")) as folder:
        save(folder)
    assert [file.stat().st_mode & 0o777 for file in Path().glob("*/*.safetensors")] == [0o640] * 2


def test_a_checkpoint_from_before_there_were_lists_is_removed_but_no_file_beside_it():
    put("checkpoint/trainer-1/trainer.json", "checkpoint/snapshot-2/shard-0-of-1.safetensors")
    names = put("checkpoint/snapshot-2/notes.txt")
    RunFolder(Path()).checkpoints.remove()
    assert intact(names) and [*map(str, Path("checkpoint").glob("*/*"))] == names
