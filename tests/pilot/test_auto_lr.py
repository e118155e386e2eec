"""`actor.lr: auto`: the search, the tuning that follows, and the schedule that it hands on."""

import math
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.config.loading import dump_config, load_run_config
from autotune.exporting import export
from autotune.pilot.actions import plain_note
from autotune.pilot.lr_schedule import found_schedule
from autotune.pilot.pilot import Pilot
from autotune.steer import set_knobs
from autotune.store.run_folder import RunFolder
from autotune.watchdog.config import WatchdogConfig
from tests.drivers.support import CutOff
from tests.pilot.support import EVERYTHING, fly, make_learner, records, small
from trainer.algorithms.agreement import agreement, agreement_sums
from trainer.algorithms.config import ActorConfig
from trainer.algorithms.schedules import lr_factor
from trainer.errors import InputError
from trainer.knobs import FIRST_TRY_LR, Knobs
from trainer.signals import Signals


class Model:
    """A step's KL is the square of its rate over `natural`, and a step at `best` is just right."""

    def __init__(self, natural, best=None, abilities=EVERYTHING, total_steps=200):
        self.natural, self.best, self.total_steps = natural, best or natural, total_steps
        self.pilot = Pilot(WatchdogConfig(guard={"momentum": 0}), abilities, auto_lr=True)
        self.knobs, self.step, self.tries = Knobs(lr=FIRST_TRY_LR, kl_coef=0.01), 0, 0

    def train(self, steps=1, **signals):
        for _ in range(steps):
            self.step += 1
            while "undo" in self._perform(self._search(signals)):
                self.tries += 1
            self._perform(self.pilot.guard(self._try(signals), self.knobs, [0]))
        return self.knobs.lr

    def _search(self, signals):
        return self.pilot.search_lr(self._try(signals), self.knobs, self.total_steps)

    def _try(self, signals):
        lr = self.knobs.lr
        size = 0.005 * (lr / self.natural) ** 2
        size = size if size < 1 else math.sqrt(size)
        agrees = 0.1 * math.tanh(math.log(self.best / lr)) if self.step > 1 else None
        made = Signals(self.step, self.step, lr=lr, update_kl=size, agreement=agrees)
        return replace(made, **signals)

    def _perform(self, actions):
        for action in actions:
            self.knobs = action.apply(self.knobs)
        return [action.kind for action in actions]


@given(st.floats(-8, -2))
def test_the_first_batch_finds_a_rate_of_any_magnitude(exponent):
    model = Model(10**exponent)
    assert 0.3 < model.train() / model.natural < 1
    assert model.tries <= 4 and model.pilot.interventions == 0


def test_a_short_run_starts_with_larger_steps():
    rates = [Model(1e-3, total_steps=steps).train() for steps in (1, 40, 80, 5000)]
    assert rates[0] == rates[1] == pytest.approx(2 * rates[2]) and rates[2] == rates[3]


def test_a_policy_that_is_nearly_certain_starts_with_smaller_steps():
    low, high, higher = (Model(1e-3).train(entropy=entropy) for entropy in (0.1, 1.0, 4.0))
    assert 2 * low < high == higher


def test_without_undo_it_climbs_by_steps_that_are_safe():
    model = Model(1e-3, abilities=replace(EVERYTHING, undo=False))
    rates = [model.train() for _ in range(6)]
    assert model.tries == 0 and rates[-1] > 0.3e-3 and max(rates) < 1.5e-3


def test_batches_that_teach_nothing_move_no_rate():
    model = Model(1e-3)
    assert model.train(5, no_signal_groups=1.0, update_kl=0.0) == FIRST_TRY_LR
    found = model.train()
    assert found > 0.3e-3
    assert model.train(5, no_signal_groups=1.0, update_kl=1e-9, agreement=0.9) == found


@pytest.mark.parametrize("best", [0.03, 0.2, 1.2])
def test_outcomes_overrule_the_size_that_it_began_with(best):
    assert Model(1e-3, best * 1e-3).train(150) == pytest.approx(best * 1e-3, rel=0.35)


def test_agreement_alone_never_takes_it_past_the_guard():
    model = Model(1e-3, best=1.0)
    assert max(model.train() for _ in range(100)) < math.sqrt(6) * 1e-3


def test_agreement_is_the_cosine_with_adams_last_step():
    mean, square = torch.tensor([1.0, -4.0]), torch.tensor([1.0, 16.0])
    for gradient, cosine in [
        ([2.0, -2.0], 1),
        ([1.0, 1.0], 0),
        ([-3.0, 3.0], -1),
        ([0.0, 0], None),
    ]:
        sums = agreement_sums([(torch.tensor(gradient), mean, square)], 1e-8)
        assert agreement(sums) == pytest.approx(cosine, abs=1e-6)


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
    values = {"steps": 22} | ({} if lr == "auto" else {"actor.lr": lr})
    autotune.train(None, values, out=tmp_path, start_from=run.model_path)
    config = load_run_config(RunFolder(tmp_path).config_path)
    assert (config.actor.lr, config.actor.lr_schedule) == (lr, "constant")
    assert least <= RunFolder(tmp_path).read_metrics()[-1].lr <= most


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


def test_a_rollback_before_the_search_does_not_cap_what_it_finds():
    model = Model(1e-3)
    ruined = Signals(1, 1, kl=math.nan, entropy=math.nan, policy_loss=math.nan, grad_norm=math.nan)
    assert "rollback" in model._perform(model.pilot.observe(ruined, model.knobs, [0]))
    assert model.train(3) > 0.3e-3


def test_a_warm_optimizer_gets_no_allowance_for_first_steps():
    pilots = [Pilot(WatchdogConfig(), EVERYTHING) for _ in range(2)]
    pilots[1].take_warm_optimizer()
    step, knobs = Signals(50, 50, update_kl=0.1), Knobs(lr=1e-3, kl_coef=0.01)
    assert [[a.kind for a in one.guard(step, knobs, [49])] for one in pilots] == [[], ["undo"]]


def test_a_schedule_from_part_of_a_run_is_exported_with_a_warning(run, tmp_path):
    assert "fitted to only" not in " ".join(export(run.path, "trl", None)[1])
    autotune.train(None, {"steps": 23}, out=tmp_path, start_from=run.model_path)
    assert "of the 23 steps" in " ".join(export(tmp_path, "trl", None)[1])


def test_a_mistyped_rate_is_told_of_auto():
    with pytest.raises(InputError, match="a number, or `auto`"):
        load_run_config(None, ["task=arithmetic", "actor.lr=atuo"])
