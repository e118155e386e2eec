"""The step guard and the reward gate."""

import math
import random
from dataclasses import replace

import pytest

from tests.pilot.support import EVERYTHING, Cockpit

NO_COPY = replace(EVERYTHING, undo=False)


def warmed(abilities=EVERYTHING, **settings):
    """Past Adam's first steps, where the target is 0.005."""
    cockpit = Cockpit(abilities, **settings)
    cockpit.guard(0.095, policy_step=1)
    return cockpit


@pytest.mark.parametrize(
    ("update_kl", "lr"), [(0.029, 1), (0.08, 0.25), (50.0, 0.1), (math.nan, 0.1), (math.inf, 0.1)]
)
def test_a_step_past_the_limit_is_undone_and_resized_to_the_target(update_kl, lr):
    cockpit = warmed()
    cockpit.guard(update_kl)
    assert [incident.action for incident in cockpit.acts()] == ["undo"] * (lr < 1)
    assert cockpit.knobs.lr == pytest.approx(lr)


def test_the_first_step_may_be_as_large_as_adam_makes_it():
    cockpit = Cockpit()
    for policy_step, update_kl in enumerate([0.19, 0.044, 0.03, 0.014], start=1):
        cockpit.guard(update_kl, policy_step)
    assert not cockpit.incidents
    cockpit.guard(0.19, policy_step=5)
    assert cockpit.acts()[0].action == "undo"


@pytest.mark.parametrize(
    ("usual", "idle", "spike", "stands"),
    [
        (0.0005, 0.0, 0.1, True),
        (0.0005, 0.0, 0.2, False),
        (0.0005, 0.0, math.nan, False),
        (0.0005, 0.75, 0.1, False),
        (0.004, 0.0, 0.1, False),
    ],
)
def test_a_spike_among_small_steps_stands_unless_the_reward_is_sparse(usual, idle, spike, stands):
    cockpit = warmed()
    for _ in range(8):
        cockpit.guard(usual)
    cockpit.guard(spike, no_signal_groups=idle)
    assert (cockpit.knobs.lr == 1) is stands


def test_one_long_step_is_noise_and_two_cut_the_rate():
    cockpit = warmed()
    for update_kl in (0.02, 0.005, 0.02):
        cockpit.guard(update_kl)
    assert cockpit.knobs.lr == 1
    cockpit.guard(0.02)
    assert cockpit.knobs.lr == pytest.approx(1 / 1.5)


@pytest.mark.parametrize("ceiling", [1, 3])
def test_the_rate_climbs_back_to_its_ceiling_when_there_is_room(ceiling):
    cockpit = warmed(guard={"max_lr_factor": ceiling})
    cockpit.guard(0.08)
    cockpit.guard(0.0)
    assert cockpit.knobs.lr == pytest.approx(0.25)
    assert "retry on the same rollouts worked" in cockpit.incidents[-1].message
    for _ in range(30):
        cockpit.guard(0.001)
    assert cockpit.knobs.lr == ceiling


@pytest.mark.parametrize(
    ("update_kls", "lr"),
    [
        pytest.param([0.005, 0.005, 0.08], 1, id="a lone batch"),
        pytest.param([0.005, 0.08], 0.25, id="an unproven rate"),
        pytest.param([0.005, 0.02, 0.08], 0.25, id="a trend"),
        pytest.param([0.005, 0.005, 0.08, 0.08], 0.0625, id="a failed retry"),
        pytest.param([0.005, 0.005, 0.08, *[0.005] * 16, 0.08], 0.25, id="again, soon"),
        pytest.param([0.005, 0.005, 0.08, *[0.005] * 17, 0.08], 1, id="again, much later"),
    ],
)
def test_a_proven_rate_comes_back_after_one_odd_batch(update_kls, lr):
    cockpit = warmed()
    for update_kl in [*update_kls, 0.005]:
        cockpit.guard(update_kl)
    assert cockpit.knobs.lr == pytest.approx(lr)


def test_the_rate_does_not_climb_back_over_a_rollbacks_remedy():
    cockpit = warmed()
    cockpit.observe(policy_loss=math.nan)
    for _ in range(10):
        cockpit.guard(0.001)
    assert cockpit.knobs.lr == 0.5


def test_retries_are_bounded():
    cockpit = warmed(guard={"max_retries": 2})
    for _ in range(3):
        cockpit.guard(math.nan)
    assert [incident.action for incident in cockpit.acts()] == ["undo", "undo", "stop"]


def test_without_a_copy_it_stops_early_and_rolls_back_only_a_ruinous_step():
    cockpit = warmed(NO_COPY)
    assert cockpit.pilot.stop_kl(1000) == pytest.approx(0.03)
    assert warmed().pilot.stop_kl(1000) is None
    cockpit.guard(0.07)
    cockpit.guard(0.08)
    assert [incident.action for incident in cockpit.acts()] == ["adjust", "rollback"]


def test_after_deep_cuts_the_rate_is_soon_back_at_its_usual_level():
    cockpit = Cockpit(guard={"momentum": 0})
    for update_kl in [0.004] * 12 + [0.3, 0.1]:
        cockpit.guard(update_kl)
    assert cockpit.knobs.lr < 0.05
    for _ in range(5):
        cockpit.guard(0.001 * cockpit.knobs.lr**2)
    assert cockpit.knobs.lr > 0.9


def test_small_steps_do_not_lead_back_to_a_rate_that_a_recent_batch_could_not_bear():
    cockpit = Cockpit(guard={"momentum": 0})
    cockpit.guard(0.12)
    for _ in range(12):
        cockpit.guard(1e-5)
    assert cockpit.knobs.lr == pytest.approx(0.5)


def test_a_retry_after_the_deepest_cut_must_meet_the_target():
    cockpit = Cockpit(guard={"momentum": 0})
    for update_kl in (6.0, 0.02, 0.01):
        cockpit.guard(update_kl)
    assert [(i.step, i.action) for i in cockpit.acts()] == [(1, "undo"), (2, "undo")]


def steady(**settings):
    cockpit, rng = Cockpit(**settings), random.Random(0)
    for _ in range(12):
        cockpit.screen(rescore=lambda: (0.0, 1.0), reward=0.6 + rng.gauss(0, 0.03))
    return cockpit


@pytest.mark.parametrize(
    ("rule", "fault", "near_miss"),
    [
        ("invalid_reward", {"invalid_rewards": 0.6}, {"invalid_rewards": 0.4}),
        ("reward_jump", {"reward": 0.2}, {"reward": 0.4}),
        ("reward_changed", {"rescore": lambda: (1.0, 0.0)}, {"rescore": lambda: (0.1, 0.8)}),
    ],
)
def test_a_broken_reward_pauses_learning_until_it_recovers(rule, fault, near_miss):
    cockpit, sound = steady(), {"reward": 0.6, "rescore": lambda: (0.0, 1.0)}
    cockpit.screen(4, **sound | fault)
    assert cockpit.pilot.holds
    cockpit.screen(**sound)
    assert not cockpit.pilot.holds
    assert [(i.rule, i.action) for i in cockpit.incidents] == [(rule, "adjust"), (rule, "note")]
    cockpit = steady()
    cockpit.screen(4, **sound | near_miss)
    assert not cockpit.acts()


def test_a_drop_that_a_large_step_explains_is_the_policys():
    cockpit = steady()
    cockpit.guard(0.02)
    cockpit.screen(reward=0.2, response_tokens=50)
    assert not cockpit.pilot.holds


def test_a_judge_that_never_repeats_itself_is_not_called_changed():
    cockpit, rng = Cockpit(), random.Random(1)
    cockpit.screen(100, rescore=lambda: (rng.random(), rng.random()), reward=0.5)
    assert not cockpit.incidents


def test_outliers_are_clipped_while_they_last_and_learning_goes_on():
    cockpit = steady()
    cockpit.screen(reward=0.6, reward_max=10.9)
    assert not cockpit.incidents
    cockpit = steady()
    cockpit.screen(3, reward=30.0, reward_max=1000.0)
    assert (cockpit.knobs.reward_clip, cockpit.pilot.holds) == ((-0.1, 1.1), False)
    cockpit.screen(reward=0.6)
    assert cockpit.knobs.reward_clip is None


def test_the_first_success_after_nothing_but_zeros_is_no_outlier():
    cockpit = Cockpit()
    cockpit.screen(10, reward=0.0, reward_max=0.0)
    cockpit.screen(reward=0.1)
    assert not cockpit.incidents


def test_patience_is_bounded():
    changed, failing = steady(gate={"max_steps": 3}), steady(gate={"max_steps": 3})
    changed.screen(8, reward=0.1)
    assert not changed.pilot.holds
    assert "new normal" in changed.incidents[-1].message
    failing.screen(4, invalid_rewards=1.0)
    assert failing.incidents[-1].action == "stop"
