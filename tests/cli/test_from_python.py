"""Rows and callables from Python train, and their folders then stand alone."""

import datetime
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import nbformat
import numpy
import pandas
import pytest
from nbclient import NotebookClient

import autotune
from autotune.cli.main import main
from autotune.cluster.connection import ray_cluster
from autotune.config.from_python import as_files
from autotune.config.loading import load_run_config
from autotune.config.search_space import load_search_space
from autotune.run.own_run import OwnRun
from trainer.data.sources import read_splits
from trainer.errors import InputError
from trainer.tasks.arithmetic_model import model_folder

ROOT = Path(__file__).parents[2]
ROWS = [{"prompt": f"{a}+{b}=", "answer": a + b} for a in range(10, 20) for b in range(10, 20)]
RUN = {"task": "arithmetic", "steps": 3, "data.batch_size": 4, "eval.prompts": 8, "tracking": []}
FORMS = {"list": list, "frame": pandas.DataFrame, "dataset": datasets.Dataset.from_list}


def digits(solution_str):
    return sum(solution_str.encode()) % 7


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Only the model, which takes long to build, is in it at first."""
    model, folder = model_folder(), tmp_path / "cache" / "autotune"
    folder.mkdir(parents=True)
    (folder / model.name).symlink_to(model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    monkeypatch.chdir(tmp_path)
    return folder / "from-python"


def read(settings):
    return read_splits(load_run_config(as_files(settings)).data)


def command(*words):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["autotune", *words])
        main()
    assert not ended.value.code


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_serves_each_key(form):
    named = {"easy": form(ROWS[:2]), "hard": form(ROWS[2:3])}
    found = read({"data": {"train": form(ROWS[4:]), "val": named}, "data.test": form(ROWS[3:4])})
    rows = [*found.val, *found.test, *found.train]
    assert [{"prompt": one.plain, "answer": one.ground_truth} for one in rows] == ROWS
    assert [one.held_out_set for one in found.val] == ["easy", "easy", "hard"]


def test_strings_are_prompts_unless_they_name_sources(tmp_path):
    prompts = ["Why is the sky blue?", "2+2=", "notes.txt"]
    for given in (prompts, pandas.Series(prompts), numpy.array(prompts)):
        assert [one.plain for one in read({"data.train": given}).train] == prompts
    (tmp_path / "my rows.txt").write_text("From a file\n")
    both = read({"data.train": ["my rows.txt", pandas.DataFrame(ROWS[:1])]})
    assert [one.plain for one in both.train] == ["From a file", "10+10="]
    assert as_files({"data.train": ["a/b", "c:d@train"]}) == {"data.train": ["a/b", "c:d@train"]}
    with pytest.raises(InputError, match="no such/fi le does not exist"):
        read({"data.train": ["my rows.txt", "no such/fi le"]})


def test_pandas_own_values_reach_the_reward_as_plain_ones():
    chat = numpy.array([{"role": "user", "content": "Hi"}])
    columns = {
        "prompt": [chat, "When?"],
        "answer": pandas.array([7, None], "Int64"),
        "day": pandas.to_datetime([None, datetime.date(2024, 2, 1)]),
        "tests": [numpy.arange(2), {"n": numpy.float32(0.5)}],
    }
    first, second = read({"data.train": pandas.DataFrame(columns, index=["x", "x"])}).train
    assert (first.chat, first.ground_truth, second.ground_truth) == (True, 7, None)
    assert first.extra_info == {"day": None, "tests": [0, 1]}
    assert second.extra_info == {"answer": None, "day": "2024-02-01T00:00:00", "tests": {"n": 0.5}}


BAD = [{"prompt": "a b"}, {"prompt": ""}]
SET = datasets.Dataset.from_list(BAD)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.train", BAD, "data.train[1]: the prompt is empty"),
        ("data.test", SET, "data.test[1]: the prompt is empty"),
        ("data.val", {"hard": pandas.DataFrame(BAD)}, "data.val.hard.iloc[1]: the prompt is empty"),
        ("data.train", [BAD[0], {"prompt": object()}], "data.train[1]: a row must hold only"),
        ("data.train", pandas.DataFrame(), "data.train: holds no prompts"),
        ("data.train", pandas.DataFrame([[1, 2]], columns=["a", "a"]), "two columns are called"),
        ("data.val", datasets.DatasetDict(train=SET), "give one split"),
        ("data.train", SET.to_iterable_dataset(), "list(data.take(N))"),
        ("data.train", {"prompt": ["a b"]}, "`dict` that it was given; give a path, a datasets"),
    ],
)
def test_bad_input_is_named_in_the_users_terms(key, value, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        autotune.train(RUN | {"data.train": ROWS}, {key: value}, out="run")
    assert not (tmp_path / "run").exists()


def test_a_folder_resumes_and_goes_on_without_python_or_the_cache(cache, monkeypatch, capsys):
    config = RUN | {"data.train": pandas.DataFrame(ROWS), "reward.function": digits}
    whole = autotune.train(config, out="whole")
    assert "Next" in capsys.readouterr().out
    assert whole.path == Path("whole") and list(whole.metrics().index) == [0, 1, 2, 3]

    def interrupted(run, advance=OwnRun.advance):
        os.kill(os.getpid(), signal.SIGINT)
        return advance(run)

    with monkeypatch.context() as patch:
        patch.setattr(OwnRun, "advance", interrupted)
        for _ in range(2):  # The second call resumes the first one's folder.
            with pytest.raises(KeyboardInterrupt):
                autotune.train(config, progress=False)
            shutil.rmtree(cache)
    assert not capsys.readouterr().out
    (folder,) = Path("studies").iterdir()
    folder.rename("moved")
    command("train", "moved/config.yaml", "--out", "moved")
    resumed = autotune.train(config, out="moved", progress=False)
    assert resumed.metrics()["reward/digits"].equals(whole.metrics()["reward/digits"])
    with pytest.raises(InputError, match="other data, model or code"):
        autotune.train(config, {"data.train": ROWS[1:]}, out="moved")

    shutil.rmtree(cache)
    command("train", "--from", "moved", "steps=4", "--out", "further")
    shutil.rmtree("moved")
    further = autotune.train("further/config.yaml", out="further", progress=False)
    assert (further.status, further.steps) == ("completed", 4)
    (reward,) = Path("further/from-python").glob("*.py")
    assert reward.stat().st_mode & 0o077 == 0


def test_a_class_has_the_same_name_in_each_process_until_it_changes(tmp_path):
    script = """
import sys
from trainer.rewards.callables import as_specs
WORDS = {"one", "two", "three", "four", sys.argv[1]}
class Known:
    def __call__(self, solution_str):
        return solution_str in WORDS
print(*as_specs([Known, Known()]))
"""

    def specs(seed, word):
        env = os.environ | {"PYTHONHASHSEED": seed, "XDG_CACHE_HOME": str(tmp_path)}
        words = [sys.executable, "-c", script, word]
        return subprocess.check_output(words, env=env, cwd=ROOT, text=True).split()

    first = specs("1", "five")
    assert first == specs("2", "five") and all(one.endswith(":Known") for one in first)
    assert not {*first} & {*specs("1", "six")}


def test_tables_may_be_swept(tmp_path):
    space = {"base": RUN, "parameters": {"data": {"train": [ROWS[:50], pandas.DataFrame(ROWS)]}}}
    corners = load_search_space(as_files(space)).kept_in(tmp_path / "home").corners
    assert [len(read_splits(one.data).train) for one in corners] == [50, 100]
    assert {Path(one.data.train).parent for one in corners} == {tmp_path / "home"}


@pytest.fixture
def two_cores():
    with ray_cluster(cpus=2):
        yield


def test_a_study_and_several_workers_need_no_cache(cache, two_cores):
    space = {"base": RUN, "parameters": {"actor.lr": [1e-4, 2e-4]}, "baselines": []}
    Path("space.yaml").write_text(json.dumps(space))
    given = {"data.train": datasets.Dataset.from_list(ROWS), "reward.function": digits}
    assert autotune.sweep("space.yaml", given, trials=1, study="study").best
    shutil.rmtree(cache)
    _, *words = json.loads(Path("study/study.json").read_text())["command"]
    command(*words, "--trials", "2")
    assert [trial.state for trial in autotune.load_study("study").trials] == ["complete"] * 2
    final = {"workers": 2, "model.lora_rank": 4, "model.quantization": "int8"}
    assert autotune.train("study/best.yaml", final, out="final").status == "completed"


def test_the_notebook_learns_and_resumes_in_a_new_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def printed():
        notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
        NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = [one for cell in notebook.cells for one in cell.get("outputs", ())]
        return "".join(one.get("text") or one.data["text/plain"] for one in outputs)

    first = printed()
    scores = re.search(r"Test score: (\S+) before, (\S+) after", first)
    assert float(scores[2]) > float(scores[1])
    assert re.search(r"\d ?s elapsed", first)  # the live view's last frame
    assert scores[0] in printed()
