"""`actor.lr: auto`: real runs, and the schedule that it hands on."""

import re

import pytest

import autotune
from autotune.config.loading import dump_config, load_run_config
from autotune.pilot.actions import plain_note
from autotune.pilot.lr_schedule import found_schedule
from autotune.store.run_folder import RunFolder
from autotune.verbs.exporting import export
from autotune.verbs.steer import set_knobs
from tests.drivers.support import CutOff
from tests.pilot.support import fly, make_learner, records, small
from trainer.algorithms.config import ActorConfig
from trainer.algorithms.schedules import lr_factor
from trainer.errors import InputError
from trainer.knobs import FIRST_TRY_LR
from trainer.signals import Signals


@pytest.mark.parametrize(
    "shape", [{}, {"lr_schedule": "cosine", "min_lr_ratio": 0.1, "lr_warmup_steps": 5}]
)
def test_the_schedule_is_of_the_steps_that_stood(shape):
    actor = ActorConfig(lr=3e-4, **shape)
    steps = [(at + 1, 3e-4 * lr_factor(actor, at, 50)) for at in range(50)]
    undone, rolled_back = [(20, 1.0)], [(31, 1.0), (32, 1.0), (30, 1.0)]
    tried = steps[:20] + undone + steps[20:30] + rolled_back + steps[30:]
    metrics = [Signals(step, at, lr=lr) for step, (at, lr) in enumerate(tried, 1)]
    found = found_schedule(metrics, [plain_note("auto_lr", 1, "found")])
    assert ActorConfig(**{key.removeprefix("actor."): v for key, v in found.items()}) == actor
    assert found_schedule(metrics, []) == {}


@pytest.mark.parametrize(
    "values", [{"watchdog.mode": "observe"}, {"watchdog.guard.form": "off"}, {"command": ["true"]}]
)
def test_it_is_refused_where_nothing_could_tune_it(values):
    assert load_run_config(None, values).actor.lr == 1e-6
    with pytest.raises(InputError, match="otherwise give a number"):
        load_run_config(None, {"task": "arithmetic", "actor.lr": "auto", **values})


def auto(**values):
    return small(actor__lr="auto", **{"steps": 20, "eval__every_steps": 10, **values})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, config = tmp_path_factory.mktemp("auto"), auto(checkpoint__save_model=True)
    RunFolder(path).write_config(dump_config(config, path))
    return fly(config, path)


@pytest.mark.parametrize(
    "values",
    [
        {"algorithm": "grpo"},
        {"actor__lr_warmup_steps": 4, "critic__warmup_steps": 2},
        {"watchdog__guard__max_copy_gb": 1e-9},
        {"watchdog__guard__form": "early_stop"},
        {"kl__controller": "hold", "kl__target": 0.5},
    ],
    ids=str,
)
def test_a_real_run_learns(tmp_path, values):
    result = fly(auto(**values), tmp_path).read_result()
    assert result.healthy and result.test_score > result.initial_test_score + 0.1
    assert 1e-4 < result.settled["actor.lr"] < 5e-3


def test_the_search_costs_no_step_and_is_no_intervention(run):
    first = run.read_metrics()[1]
    assert first.policy_step == 1 and first.lr > 100 * FIRST_TRY_LR
    (found,) = [one for one in run.read_incidents() if one.rule == "auto_lr"]
    assert (found.step, found.action) == (1, "note")


def test_a_resumed_run_is_the_same_run(run, tmp_path):
    def cut_off(step):
        if step == 8:
            raise CutOff

    config = auto(checkpoint__every_steps=5)
    with pytest.raises(CutOff):
        fly(config, tmp_path, before_step=cut_off)
    RunFolder(tmp_path).write_config(dump_config(config, tmp_path))
    assert "optim.lr=0.00" in export(tmp_path, "verl", None)[0]
    assert records(fly(config, tmp_path)) == records(run)


def test_other_trainers_get_the_schedule_and_we_get_auto(run):
    lr = run.read_result().settled["actor.lr"]
    assert f"actor_rollout_ref.actor.optim.lr={lr}\n" in export(run.path, "verl", None)[0]
    assert f"learning_rate: {lr}\n" in export(run.path, "trl", None)[0]
    assert "lr: auto" in export(run.path, "autotune", None)[0]


@pytest.mark.parametrize(("lr", "least", "most"), [("auto", 1e-4, 5e-3), (1e-6, 1e-6, 1e-6)])
def test_a_run_from_its_model_tunes_again_unless_given_a_rate(run, tmp_path, lr, least, most):
    values = {"steps": 30} | ({} if lr == "auto" else {"actor.lr": lr})
    autotune.train(None, values, out=tmp_path, start_from=run.model_path)
    config = load_run_config(RunFolder(tmp_path).config_path)
    assert (config.actor.lr, config.actor.lr_schedule) == (lr, "constant")
    assert least <= max(one.lr or 0 for one in RunFolder(tmp_path).read_metrics()) <= most


def test_a_rate_that_the_user_sets_ends_the_tuning(tmp_path):
    config = auto(steps=8, changes=["4:actor.lr=2e-5"])
    folder = fly(config, tmp_path, make_learner(config))
    assert {one.lr for one in folder.read_metrics()[5:]} == {2e-5}
    assert "actor.lr_schedule" not in folder.read_result().settled


def test_a_rate_from_the_first_step_is_exported_as_it_is(tmp_path):
    config = auto(steps=2, changes=["0:actor.lr=2e-5"])
    RunFolder(tmp_path).write_config(dump_config(config, tmp_path))
    assert fly(config, tmp_path).read_result().settled["actor.lr"] == 2e-5


def test_under_hold_a_rate_that_was_set_is_exported_as_it_was_used(tmp_path):
    held = {"kl__controller": "hold", "kl__target": 0.02, "algorithm": "grpo"}
    config = auto(steps=8, changes=["2:actor.lr=3e-2"], **held)
    RunFolder(tmp_path).write_config(dump_config(config, tmp_path))
    most = max(one.lr or 0 for one in fly(config, tmp_path).read_metrics())
    assert float(re.search(r"learning_rate: (\S+)", export(tmp_path, "trl", None)[0])[1]) <= most


def test_a_live_run_cannot_be_set_to_auto(tmp_path):
    def try_it(step):
        if step == 1:
            set_knobs(tmp_path, None, ["actor.lr=auto"])

    RunFolder(tmp_path).write_config(dump_config(auto(), tmp_path))
    with pytest.raises(InputError, match="only be chosen when a run starts"):
        fly(auto(), tmp_path, before_step=try_it)


def test_a_schedule_from_part_of_a_run_is_exported_with_a_warning(run, tmp_path):
    assert "fitted to only" not in " ".join(export(run.path, "trl", None)[1])
    autotune.train(None, {"steps": 23}, out=tmp_path, start_from=run.model_path)
    assert "of the 23 steps" in " ".join(export(tmp_path, "trl", None)[1])


def test_a_mistyped_rate_is_told_of_auto():
    with pytest.raises(InputError, match="a number, or `auto`"):
        load_run_config(None, ["task=arithmetic", "actor.lr=atuo"])
