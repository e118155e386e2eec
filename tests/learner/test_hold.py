from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.config.loading import dump_config, load_run_config
from autotune.store.run_folder import RunFolder
from autotune.verbs.exporting import export
from tests.learner.support import make_learner, train
from tests.pilot.support import fly
from trainer.algorithms.hold import Hold
from trainer.algorithms.kl import steadiest_kl
from trainer.signals import Signals

HELD = {"kl.controller": "hold", "kl.target": 0.05, "data.batch_size": 12, "rollout.n": 8}
IN_LOSS = {"algorithm": "grpo", "kl.placement": "loss"}


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ({"kl.coef": 0.0, "watchdog.mode": "off"}, 1),
        ({**IN_LOSS, "kl.coef": 10.0, "actor.lr": 1e-2}, 1000),
    ],
)
def test_kl_stays_near_the_target_and_reward_rises(tmp_path, values, scale):
    def right(prompts, texts):
        return [scale * (t == p.ground_truth) for p, t in zip(prompts, texts, strict=True)]

    trainers = {key: value for key, value in values.items() if key != "watchdog.mode"}
    config = load_run_config(None, {"task": "arithmetic", "steps": 45, **HELD, **values})
    steps = fly(config, tmp_path, make_learner(HELD | trainers, right)).read_metrics()[1:]
    assert 0.5 < fmean(step.kl for step in steps[30:]) / 0.05 < 1.5
    assert fmean(step.reward for step in steps[30:]) > fmean(step.reward for step in steps[:3])


def test_a_checkpoint_holds_the_controllers_state(tmp_path):
    whole, second = make_learner(HELD), make_learner(HELD)
    train(whole, 3)
    whole.save(tmp_path)
    second.load(tmp_path)
    assert train(second, 3) == train(whole, 3)


positive = st.floats(1e-4, 1e2)


@given(kl=positive, spread=positive, target=positive)
def test_the_penalty_tightens_as_kl_grows(kl, spread, target):
    near, far = (Hold().after(kl=k, spread=spread) for k in (kl, 2 * kl))
    assert far.coef(target) >= near.coef(target) > 0


def test_a_step_that_is_not_finite_changes_nothing():
    hold, nan = Hold().after(kl=0.1, spread=1.0), float("nan")
    assert hold.after(kl=nan, spread=nan) == hold


@pytest.mark.parametrize(("shift", "noise"), [(0.2, 0.3), (2.0, 1.2)])
def test_the_steadiest_estimate_is_right_and_far_steadier_than_k1_when_kl_is_small(shift, noise):
    """Two unit Gaussians that lie `shift` apart have a KL of shift² / 2."""
    draws = torch.randn(300, 200, generator=torch.Generator().manual_seed(0)) + shift
    ours, reference = -((draws - shift) ** 2) / 2, -(draws**2) / 2
    estimates = torch.tensor([steadiest_kl(*pair) for pair in zip(ours, reference, strict=True)])
    assert estimates.mean() == pytest.approx(shift**2 / 2, rel=0.1)
    assert estimates.std() < noise * (ours - reference).mean(1).std()


def test_an_export_carries_what_the_controller_chose_and_says_so(tmp_path):
    run = RunFolder(tmp_path)
    config = load_run_config(None, HELD | IN_LOSS | {"actor.lr": 1e-3})
    run.write_config(dump_config(config, tmp_path))
    for step, lr in enumerate([9e-4, 9e-4, 9e-4, 1e-4, 2e-4, 3e-4], 1):
        run.append_metrics(Signals(step, lr=lr, kl_coef=1000 * lr))
    text, notes = export(tmp_path, "trl", None)
    assert {"learning_rate: 0.0002", "beta: 0.2"} <= set(text.splitlines())
    assert any("no `hold` controller" in note for note in notes)
