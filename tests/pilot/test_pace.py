"""The pace, on made-up models whose steps grow as the square of the learning rate."""

import math
import random
from dataclasses import replace
from statistics import median

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.pilot.support import EVERYTHING, Cockpit, square_law
from trainer.algorithms.kl import update_kl
from trainer.knobs import FIRST_TRY_LR, Knobs

NO_COPY = replace(EVERYTHING, undo=False)
MODEL = square_law(1e-3)


def fixed(lr, abilities=EVERYTHING, **settings):
    return Cockpit(abilities, Knobs(lr=lr, kl_coef=0.01), **settings)


def auto(abilities=EVERYTHING, **settings):
    return fixed(FIRST_TRY_LR, abilities, auto=True, **settings)


@given(st.floats(-8, -2.1))
def test_the_first_batch_finds_a_rate_of_any_magnitude(exponent):
    cockpit = auto()
    assert 0.7 < cockpit.train(square_law(10**exponent)) / 10**exponent < 1.45
    assert cockpit.tries <= 4 and not cockpit.acts()


def test_short_runs_take_larger_steps_and_a_sure_model_smaller_ones():
    def size(total_steps, entropy):
        return MODEL(auto(total_steps=total_steps).train(MODEL, entropy=entropy))

    assert size(1, 1) == size(16, 1) == pytest.approx(10 * size(160, 1))
    assert size(40, 2) == pytest.approx(10 * size(40, 0.2))


def test_the_rate_follows_a_model_that_changes_and_fades_at_the_end():
    cockpit = auto(total_steps=80)
    first = cockpit.train(MODEL, steps=10)
    assert cockpit.train(square_law(3e-3), steps=30) == pytest.approx(3 * first, rel=0.01)
    assert cockpit.train(square_law(3e-3), steps=40) < first / 10


def test_a_schedule_that_already_fades_is_not_doubled():
    cockpit = auto()
    rates = [cockpit.train(MODEL, schedule=1 - step / 40) for step in range(31)]
    assert rates[30] == pytest.approx(rates[0] / 4, rel=0.01)


def test_a_target_that_the_user_gives_is_kept_to_the_end():
    cockpit = auto(guard={"target_kl": 0.003})
    assert MODEL(cockpit.train(MODEL, steps=40, entropy=0.2)) == pytest.approx(0.003)


def test_batches_that_teach_nothing_move_no_rate():
    cockpit = auto()
    assert cockpit.train(lambda lr: 0.0, steps=5, no_signal_groups=1.0) == FIRST_TRY_LR
    found = cockpit.train(MODEL)
    assert cockpit.train(lambda lr: 1e-9, steps=5, no_signal_groups=1.0) == pytest.approx(found)


def test_without_undo_it_climbs_by_steps_that_are_safe():
    cockpit = auto(NO_COPY)
    assert cockpit.train(MODEL, steps=7) == pytest.approx(1e-3)
    assert cockpit.tries == 0 and max(cockpit.sizes) < 0.021


def test_a_sound_rate_is_left_alone_with_adams_large_first_steps():
    cockpit = fixed(1e-3)
    for size in [0.3, 0.15, 0.1, *[0.03, 1e-5] * 18]:
        assert cockpit.train(lambda lr, size=size: size) == 1e-3
    assert not cockpit.incidents and cockpit.pilot.settled(cockpit.knobs) == {}


@pytest.mark.parametrize("lr", [0.01, 0.03, 1e3])
@pytest.mark.parametrize("schedule", [1, 0.25])
def test_a_dangerous_rate_gives_way_to_the_target_in_one_incident(lr, schedule):
    cockpit = fixed(lr / schedule)
    in_force = cockpit.train(MODEL, schedule=schedule)
    (undo,) = cockpit.incidents
    assert (undo.action, undo.knobs_before["lr"], undo.knobs_after["lr"]) == ("undo", lr, in_force)
    assert f"from {lr:.3g} to {in_force:.3g}" in undo.message
    assert cockpit.train(MODEL, steps=5) == pytest.approx(1e-3)


def test_one_odd_batch_is_taken_again_and_hardly_slows_the_run():
    cockpit = auto()
    cockpit.train(MODEL, steps=5)
    assert cockpit.train(square_law(1e-4)) == pytest.approx(1e-4, rel=0.5)
    assert cockpit.train(MODEL, steps=3) > 0.8e-3


@pytest.mark.parametrize(("factor", "lr"), [(1, 2e-4), (3, 6e-4)])
def test_a_number_is_a_ceiling(factor, lr):
    cockpit = fixed(2e-4, guard={"max_lr_factor": factor, "target_kl": 0.02})
    assert cockpit.train(MODEL, steps=10) == pytest.approx(lr)


def test_tries_are_bounded():
    cockpit = fixed(1e-3)
    cockpit.train(lambda lr: math.nan)
    assert [incident.action for incident in cockpit.acts()] == ["stop"] and cockpit.tries == 8


@pytest.mark.parametrize(
    ("before", "size", "action"),
    [(20, 0.15, "adjust"), (20, 0.5, "rollback"), (0, 0.5, "rollback")],
)
def test_without_a_copy_a_ruinous_step_is_rolled_back_whenever_it_comes(before, size, action):
    cockpit = fixed(1e-3, NO_COPY)
    for one in [*[0.02] * before, size]:
        cockpit.train(lambda lr, one=one: one)
    assert [incident.action for incident in cockpit.acts()] == [action]


@pytest.mark.parametrize("lr", [5e-3, 0.1])
def test_without_a_copy_a_dangerous_rate_gives_way_to_the_target_in_one_incident(lr):
    cockpit = fixed(lr, NO_COPY)
    assert cockpit.train(MODEL, steps=5) == pytest.approx(1e-3)
    assert len(cockpit.acts()) == 1


def test_a_rollback_before_the_search_does_not_cap_what_it_finds():
    cockpit = auto()
    cockpit.observe(policy_loss=math.nan)
    assert cockpit.acts()[0].action == "rollback" and cockpit.train(MODEL, steps=3) > 0.7e-3


def held(lr, target, **settings):
    knobs = Knobs(lr=lr, kl_coef=0.01, kl_controller="hold", kl_target=target)
    return Cockpit(NO_COPY if settings else EVERYTHING, knobs, total_steps=200, **settings)


@pytest.mark.parametrize("settings", [{}, {"mode": "off"}, {"mode": "table"}], ids=str)
@pytest.mark.parametrize("floor", [0, 1e-3, 4e-3])
def test_hold_keeps_its_steps_small_near_the_target_whatever_rounding_adds(floor, settings):
    cockpit, rng = held(1e-2, 0.05, **settings), random.Random(0)
    rounded = {"rounding_kl": floor or None}

    def measured(lr):
        return MODEL(lr) + floor * rng.uniform(0.7, 1.3)

    far = cockpit.train(measured, steps=8, kl=0.0, **rounded)
    near = median(cockpit.train(measured, kl=0.05, **rounded) for _ in range(100))
    assert 0.3 < MODEL(far) / (0.26**2 * 0.05) < 1.5
    assert 0.3 < MODEL(near) / (0.06**2 * 0.05) < 1.5


@pytest.mark.parametrize(("coherence", "most"), [(0.3, 1), (0.6, 1.3)])
def test_a_learned_reward_uses_most_of_the_allowed_drift_and_little_more(coherence, most):
    """KL is seen a step late, so steps that mostly point one way overshoot, and are rolled back."""
    cockpit, distance = fixed(1e-3, total_steps=80), 0.0
    cockpit.pilot.limit_drift(0.85)
    for _ in range(80):
        distance += coherence * math.sqrt(MODEL(cockpit.train(MODEL, kl=distance**2)))
    assert 0.7 < distance**2 < most
    assert [incident.rule for incident in cockpit.acts()] == ["over_optimisation"]


@pytest.mark.parametrize(
    ("moved", "advantage", "counts"),
    [(6.0, 1.0, 1), (-6.0, -1.0, 1), (-6.0, 0.0, 5.0025), (-6.0, 1.0, 5.0025), (0.1, 1.0, 0.0052)],
    ids=["rare success", "odd response", "bystander", "good response", "small"],
)
def test_only_a_fall_that_was_not_meant_counts_in_full(moved, advantage, counts):
    old = torch.tensor([-7.0])
    assert update_kl(old, old + moved, torch.tensor([advantage])) == pytest.approx(counts, abs=1e-4)
