"""The brake on a learned reward, and the pilot beside the `hold` controller."""

import math

import pytest

from autotune.pilot.drift import Cost
from tests.pilot.support import Cockpit
from tests.pilot.test_pilot import collapse
from trainer.knobs import Knobs

HELD = Knobs(lr=1.0, kl_coef=0.01, kl_controller="hold", kl_target=0.5)


def drifted(cockpit, speed, steps):
    """The forgetting at the end, where its logarithm grows by `speed` times the learning rate."""
    lost = 0.0
    for step in range(2, steps + 1, 2):
        lost += 2 * speed * cockpit.knobs.lr
        cost = Cost(math.exp(lost), kl=lost / 2, response_tokens=12)
        cockpit._perform(cockpit.pilot.limit_drift(step, cost, cockpit.knobs))
    return math.exp(lost)


@pytest.mark.parametrize("speed", [0.02, 0.05, 0.1])
def test_the_brake_uses_most_of_the_allowed_drift_and_no_more(speed):
    cockpit = Cockpit()
    assert 1.7 < drifted(cockpit, speed, 100) <= cockpit.config.health.max_forgetting
    assert cockpit.knobs.kl_coef >= 0.05


def test_a_run_that_stays_well_inside_the_limit_is_left_alone():
    cockpit = Cockpit()
    assert drifted(cockpit, 0.005, 100) > 1.6
    assert not cockpit.incidents


def test_under_hold_remedies_move_the_target_and_never_the_coefficient():
    braked, ruined = Cockpit(knobs=HELD), Cockpit(knobs=HELD)
    drifted(braked, 0.05, 20)
    collapse(ruined)
    assert braked.knobs.kl_target < 0.5 and ruined.knobs.kl_target == 0.25
    assert braked.knobs.kl_coef == ruined.knobs.kl_coef == 0.01


@pytest.mark.parametrize(("kl", "noted"), [(0.6, False), (0.8, True)])
def test_the_table_does_not_object_to_a_kl_that_hold_keeps(kl, noted):
    cockpit = Cockpit(knobs=HELD)
    cockpit.observe(20, kl=kl)
    assert not cockpit.acts()
    assert bool(cockpit.incidents) is noted
