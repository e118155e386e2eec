"""Chosen trials, changed ranges, a winner that is taken over, and the table as CSV."""

import csv
import io

import pytest

import autotune
from autotune.process.interrupts import Interrupted
from autotune.report.overview import read_overview
from autotune.store.lock import locked
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Steering
from autotune.store.study_folder import StudyFolder
from autotune.verbs import steer
from tests.compat.surface import cli
from tests.search.processes import assert_whole
from tests.search.support import write_space
from tests.store.support import SMALL
from trainer.errors import InputError

pytestmark = pytest.mark.usefixtures("here")
BASE = SMALL | {"steps": 2}


def test_a_chosen_trial_is_added_once_also_to_a_running_sweep(tmp_path):
    space, folder = write_space(tmp_path, base=BASE, trials=1), StudyFolder(tmp_path / "study")
    wish = "actor.lr=2e-4 kl_coef=0.02"
    for _ in range(2):
        trials = autotune.sweep(space, study="study", tries=[wish]).trials
        assert [trial.chosen for trial in trials] == [True, False]
    assert trials[0].params == {"actor.lr": 2e-4, "kl.coef": 0.02}
    assert read_overview(folder).label(trials[0]) == "trial 0 (chosen)"
    with locked(folder.path):
        assert "Asked the sweep" in cli("sweep", space, "--study", "study", "--try", "seed=5")
    assert autotune.sweep(space, study="study").trials[2].params["seed"] == 5
    with pytest.raises(InputError, match=r"--try cannot change `eval\.prompts`"):
        autotune.sweep(space, study="study", tries=["eval.prompts=8"])


def test_a_stopped_sweep_is_resumed_where_it_was(tmp_path, monkeypatch):
    space, folder = write_space(tmp_path, base=SMALL, trials=2), StudyFolder(tmp_path / "study")
    append = RunFolder.append_metrics

    def stop_after_a_step(run, signals):
        append(run, signals)
        if signals.step == 1:
            steer.stop(folder.path, None)

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="autotune stop") as ended:
        patch.setattr(RunFolder, "append_metrics", stop_after_a_step)
        autotune.sweep(space, study="study")
    assert (ended.value.exit_code, len(folder.read_trials())) == (130, 1)
    assert folder.run(0).checkpoints.read().step == folder.run(0).last_step() < 4
    with pytest.raises(InputError, match="no sweep is running"):
        steer.stop(folder.path, None)

    folder.ask_to_stop()  # As if a sweep had been killed before it could obey.
    autotune.sweep(space, study="study")
    assert [trial.steps for trial in assert_whole(folder.path, 2)] == [4, 4]


@pytest.mark.parametrize("scheduler", ["none", "pbt"])
def test_best_yaml_repeats_a_winner_that_set_has_changed(tmp_path, monkeypatch, scheduler):
    folder, append = StudyFolder(tmp_path / "study"), RunFolder.append_metrics

    def set_after_a_step(run, signals):
        append(run, signals)
        if signals.step == 1:
            rate = 1e-4 * (1 + int(run.path.name))
            run.append_steering(Steering(at=1.0, knobs={"lr": rate}))

    space = {"base": SMALL, "parameters": {"kl.coef": {"low": 1e-3, "high": 1e-2}}, "baselines": []}
    space |= {"trials": 2, "scheduler": scheduler, "population": {"generations": 2}}
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append_metrics", set_after_a_step)
        study = autotune.sweep(space, study="study")
    rates = [[one for one in trial.changes if "actor.lr" in one] for trial in study.trials]
    assert [len(own) for own in rates] == [1, 1] and (rates[0] == rates[1]) == (scheduler == "pbt")
    autotune.train(folder.best_path, out=tmp_path / "again")
    won, again = folder.run(study.best.number), RunFolder(tmp_path / "again")
    assert again.read_metrics()[-1].kl == won.read_metrics()[-1].kl


def test_a_grid_is_narrowed_and_widened_without_losing_a_trial(tmp_path):
    for rates, count in [([1e-5, 1e-4], 2), ([1e-4], 2), ([1e-4, 1e-3], 3)]:
        search = {"sampler": "grid", "scheduler": "none", "baselines": []}
        space = {"base": BASE, "parameters": {"actor.lr": rates}, **search}
        study = autotune.sweep(space, study="study")
        assert len(study.trials) == count
    assert sorted(trial.params["actor.lr"] for trial in study.trials) == [1e-5, 1e-4, 1e-3]


def test_start_from_tries_the_earlier_winner_first(tmp_path):
    first = autotune.sweep(write_space(tmp_path, base=BASE, trials=1), study="first")
    space = write_space(tmp_path, base=BASE, trials=1, start_from="first")
    longer = autotune.sweep(space, ["steps=3"], study="longer")
    assert longer.best.params == first.best.params and assert_whole(longer.path, 1)


def test_csv_cells_are_never_formulas(tmp_path):
    from tests.report.folders import make_study

    trial = {"params": {"data.system_prompt": '=1+1,\n"x"', "actor.lr": 1e-5}, "score": -0.5}
    make_study(tmp_path / "s", [trial])
    (row,) = csv.DictReader(io.StringIO(cli("status", "s", "--csv")))
    assert row["params.data.system_prompt"] == '\'=1+1,\n"x"'
    assert (row["score"], row["params.actor.lr"], row["best"]) == ("-0.5", "1e-05", "True")
