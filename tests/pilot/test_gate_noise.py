"""The gate beside rewards that are noisy, or that change, over many made-up runs."""

import json
import random

import pytest

from tests.pilot.support import Cockpit

KNOWN = (0.0,) * 6 + (1.0,) * 6


def checker(rng, wrong, change=lambda reward: reward):
    return lambda: [change(abs(value - (rng.random() < wrong))) for value in KNOWN]


@pytest.mark.parametrize("wrong", [0.05, 0.15])
def test_a_noisy_checker_pauses_at_most_one_long_run_in_twenty(wrong):
    paused = 0
    for seed in range(20):
        cockpit = Cockpit()
        cockpit.screen(300, rescore=checker(random.Random(seed), wrong), reward=0.5)
        paused += bool(cockpit.incidents)
    assert paused <= 1


def test_other_known_responses_are_no_change():
    cockpit = Cockpit()
    cockpit.screen(8, rescore=lambda: (0.0, 1.0), reward=0.5)
    cockpit.screen(8, rescore=lambda: KNOWN, reward=0.5)
    assert not cockpit.incidents


@pytest.mark.parametrize(
    ("change", "pauses"),
    [
        (lambda reward: 1 - reward, True),
        (lambda reward: 0.0, True),
        (lambda reward: reward - 1, False),
        (lambda reward: 3 * reward - 100, False),
    ],
)
def test_a_change_shows_through_noise_and_pauses_unless_the_ranking_holds(change, pauses):
    cockpit, rng = Cockpit(), random.Random(0)
    cockpit.screen(20, rescore=checker(rng, 0.05), reward=0.5)
    ends = dict(zip(("reward_min", "reward_max"), sorted(map(change, (0.0, 1.0))), strict=True))
    cockpit.screen(6, rescore=checker(rng, 0.05, change), reward=change(0.5), **ends)
    assert "reward_changed" in {incident.rule for incident in cockpit.incidents}
    assert cockpit.pilot.holds is pauses
    cockpit.pilot.load_state_dict(json.loads(json.dumps(cockpit.pilot.state_dict())))
    assert cockpit.pilot.holds is pauses
