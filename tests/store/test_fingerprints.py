"""Two experiments are never mixed in one folder."""

import os
import shutil
from pathlib import Path

import pytest

import autotune
from autotune.config.fingerprints import fingerprints
from autotune.config.loading import load_run_config
from autotune.report.overview import read_overview
from autotune.search.dispatcher import Dispatcher
from autotune.search.study import Study
from autotune.store.study_folder import StudyFolder
from benchmarks.search.in_process import ONE_AT_A_TIME
from tests.search.support import plan_of, write_space
from tests.store.support import SMALL, stop_at
from trainer.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
REWARD = """from helper import SCALE
def score(solution_str, **_):
    return SCALE * len(set(solution_str))
"""


def sums(path, count=200, start=0):
    Path(path).parent.mkdir(exist_ok=True)
    rows = [
        f"{n % 90 + 10}+{n // 9 + 10}=,{n % 90 + n // 9 + 20}" for n in range(start, start + count)
    ]
    Path(path).write_text("\n".join(["prompt,answer", *rows]) + "\n")
    return SMALL | {"data.train": str(path)}


def reward(scale):
    Path("reward.py").write_text(REWARD)
    Path("helper.py").write_text(f"SCALE = {scale}\n")
    return SMALL | {"reward.function": "reward.py:score", "steps": 2}


def test_other_data_of_the_same_name_is_refused_and_the_same_data_elsewhere_resumes():
    stop_at(2, "run", sums("v1/train.csv"))
    with pytest.raises(InputError, match=r"data.train: v1/train.csv \(.*-> v2/train.csv \("):
        autotune.train(None, sums("v2/train.csv", start=1), out="run")
    assert autotune.train(None, sums("v3/copy.csv"), out="run").steps == 4
    with pytest.raises(InputError, match="other data, model or code"):
        autotune.train(None, sums("v2/train.csv", start=1), out="run")


@pytest.mark.parametrize("recorded", [True, False])
def test_shortened_data_is_refused_until_it_is_accepted(recorded):
    folder = stop_at(2, "run", sums("train.csv"))
    before = folder.read_metrics()
    if not recorded:
        os.remove("run/inputs.json")  # as release 0.1.0 left it
    shorter = sums("train.csv", count=30)
    with pytest.raises(InputError, match="accept_changes=new_scores"):
        autotune.train(None, shorter, out="run")
    result = autotune.train(None, shorter | {"accept_changes": "new_scores"}, out="run")
    assert result.status == "completed" and folder.read_metrics()[:3] == before
    (said,) = read_overview(folder).accepted
    assert said.startswith("After step 2, the inputs changed (data")
    assert "inputs_changed" in {incident.rule for incident in folder.read_incidents()}
    assert load_run_config(folder.config_path).accept_changes is None


def test_a_model_is_known_by_its_content_and_not_by_its_name_or_its_notes():
    def digest(path):
        config = load_run_config(None, {"task": "arithmetic", "model.path": path})
        return fingerprints([config])["model.path"].digest

    Path("A/final").mkdir(parents=True)
    with open("A/final/model.safetensors", "wb") as weights:
        weights.truncate(15 * 10**9)  # sparse, and as large as a 7B model
    Path("B/final").mkdir(parents=True)
    Path("B/final/notes.txt").write_text("the better one")
    with open("B/final/model.safetensors", "wb") as weights:
        weights.truncate(15 * 10**9)
        assert digest("A/final") == digest("B/final")
        weights.seek(7 * 10**9)
        weights.write(b"\1" * 4096 * 4096 * 2)  # one matrix
    assert digest("A/final") != digest("B/final")
    shutil.rmtree("A"), shutil.rmtree("B")


def test_scores_from_before_and_after_an_edited_reward_are_not_ranked_together(tmp_path):
    space = write_space(tmp_path, base=reward(10), trials=1, baselines=["conservative"])
    autotune.sweep(space, study="study")
    Path("helper.py").write_text("SCALE = 10  # a comment\n")
    with pytest.raises(InputError, match=r"reward.function: .*reward.py:score"):
        autotune.sweep(space, study="study", trials=2)
    kept = autotune.sweep(space, ["accept_changes=same_scores"], study="study", trials=2)
    assert [trial.feasible for trial in kept.trials] == [True, True]
    reward(1)
    study = autotune.sweep(space, ["accept_changes=new_scores"], study="study", trials=2)
    assert [trial.superseded for trial in study.trials] == [True, True, False, False]
    assert [trial.baseline for trial in study.trials[2:]] == ["yours", "conservative"]
    assert study.best.number > 1 and study.best.score < study.trials[0].score
    assert len(read_overview(StudyFolder(study.path)).accepted) == 2
    assert "accept_changes: null" in Path("study/best.yaml").read_text()


def test_an_edit_while_the_sweep_runs_stops_it_before_the_next_trial(tmp_path):
    study = Study(StudyFolder(tmp_path / "study"), plan_of(tmp_path, base=reward(10)))
    reward(1)
    with pytest.raises(InputError, match="other data, model or code"):
        Dispatcher(study, ONE_AT_A_TIME).next_job()
