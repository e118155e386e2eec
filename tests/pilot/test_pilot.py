"""What each mode does about what the watchdog says."""

import json
import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.pilot.actions import Abilities, Checkup
from autotune.pilot.pilot import Pilot
from autotune.watchdog.verdict import Verdict
from tests.pilot.support import EVERYTHING, Cockpit
from trainer.knobs import Knobs

FINE = Checkup(setback=None, improving=False, gained=True, best_step=0)


def collapse(cockpit, good_steps=20):
    """Good steps, then a reward of nothing until the pilot acts."""
    rng, acts = random.Random(cockpit.step), len(cockpit.acts("collapse"))
    for _ in range(good_steps):
        cockpit.observe(reward=0.8 + rng.gauss(0, 0.01))
    began = cockpit.step + 1
    while len(cockpit.acts("collapse")) == acts and cockpit.step < began + 12:
        cockpit.observe(reward=0.0)
    return began


@pytest.mark.parametrize(
    ("steps", "signals", "changed"),
    [
        (4, {"kl": 0.16}, {"kl_coef": 0.015}),
        (8, {"kl": 0.16}, {"kl_coef": 0.0225}),
        (4, {"kl": 0.12}, {"kl_coef": 0.012}),
        (12, {"kl": 0.001}, {"kl_target": 0.08}),
        (4, {"kl_variance": 0.06}, {"kl_estimator": "k3+"}),
        (4, {"entropy": 0.19}, {"entropy_coef": 0.01}),
        (4, {"entropy": 0.5}, {}),
        (24, {"reward": 0.5}, {"lr": 0.9, "epochs": 2}),
        (12, {"value_loss": 0.6}, {}),
        (1, {"value_loss": math.nan}, {"algorithm": "grpo"}),
    ],
)
def test_table_applies_each_remedy_literally(steps, signals, changed):
    cockpit = Cockpit(mode="table")
    before = cockpit.knobs
    cockpit.observe(steps, **signals)
    assert cockpit.incidents
    for name in Knobs.__slots__:
        assert getattr(cockpit.knobs, name) == pytest.approx(
            changed.get(name, getattr(before, name))
        )


@pytest.mark.parametrize(
    "signals", [{"kl": 0.31}, {"reward_variance": 3.0}, {"kl": 0.16, "entropy": 0.05}]
)
def test_table_rolls_back_to_before_the_check(signals):
    cockpit = Cockpit(mode="table")
    cockpit.observe(4, **dict.fromkeys(signals, 0.05) | {"entropy": 2.0})
    cockpit.observe(4, **signals)
    assert [(i.action, i.restored_to) for i in cockpit.acts()] == [("rollback", 3)]


def test_table_fixes_the_controller_on_a_runaway_and_then_stops():
    cockpit = Cockpit(mode="table")
    cockpit.observe(40, kl=0.25)
    assert [(i.step, i.action) for i in cockpit.acts("kl_runaway")] == [
        (20, "adjust"),
        (40, "stop"),
    ]
    assert cockpit.knobs.kl_controller == "fixed"


def test_auto_raises_the_coefficient_by_half_with_a_cooldown_and_a_ceiling_then_relaxes():
    cockpit = Cockpit()
    cockpit.observe(60, kl=0.17)
    raises = cockpit.acts("kl_high")
    assert [i.step for i in raises] == [4, 12, 20]
    assert raises[0].message == (
        "Mean KL was 0.17, above 0.15; raised the KL coefficient from 0.01 to 0.015."
    )
    assert cockpit.pilot.settled(cockpit.knobs) == {"kl.coef": pytest.approx(0.01 * 1.5**3)}
    cockpit.observe(80, kl=0.05)
    assert cockpit.knobs.kl_coef == pytest.approx(0.01)


def test_a_long_stay_in_the_elevated_band_leaves_room_for_kl_high():
    cockpit = Cockpit()
    cockpit.observe(200, kl=0.12)
    before = cockpit.knobs.kl_coef
    cockpit.observe(4, kl=0.16)
    assert cockpit.knobs.kl_coef == pytest.approx(before * 1.5)


def test_a_coefficient_of_zero_is_raised_to_something():
    cockpit = Cockpit(knobs=Knobs(lr=1.0, kl_coef=0.0))
    cockpit.observe(4, kl=0.2)
    assert cockpit.knobs.kl_coef == 0.001


def test_auto_leaves_a_learning_run_alone_however_many_rows_it_breaches():
    cockpit = Cockpit()
    cockpit.examine = lambda: FINE
    for step in range(80):
        breaches = {"kl": 0.44, "entropy": 0.05, "kl_variance": 0.2, "reward_variance": 3.0}
        cockpit.observe(reward=min(step / 40, 1), **breaches)
    assert {incident.rule for incident in cockpit.acts()} == {"kl_high"}
    assert {"kl_critical", "collapse", "entropy_low"} <= {i.rule for i in cockpit.incidents}


@pytest.mark.parametrize(("gained", "rollbacks"), [(True, 0), (False, 1)])
def test_a_grave_breach_rolls_back_only_a_run_with_no_gain_anywhere(gained, rollbacks):
    cockpit = Cockpit()
    cockpit.examine = lambda: replace(FINE, gained=gained)
    cockpit.observe(24, kl=0.4, reward=0.5)
    assert len(cockpit.acts("kl_critical")) == rollbacks


@pytest.mark.parametrize(("slope", "lowered"), [(0.02, True), (0.0, False)])
def test_kl_low_lowers_the_target_only_while_reward_surges(slope, lowered):
    cockpit = Cockpit()
    for step in range(24):
        cockpit.observe(kl=0.001, reward=0.1 + slope * step)
    assert bool(cockpit.acts("kl_low")) == lowered


@pytest.mark.parametrize(("reward", "kept"), [(0.6, True), (0.5, False)])
def test_an_adjustment_that_does_not_help_is_taken_back(reward, kept):
    cockpit = Cockpit()
    cockpit.observe(24, reward=0.5, entropy=0.1)
    assert cockpit.knobs.entropy_coef == 0.01
    cockpit.observe(8, reward=reward, entropy=0.1)
    assert cockpit.knobs.entropy_coef == (0.01 if kept else 0)
    verdict = next(i for i in cockpit.incidents if "the change at step 24" in i.message.lower())
    assert ("worked" if kept else "did not help") in verdict.message


def test_a_rollback_goes_to_before_the_onset_and_says_that_it_worked():
    cockpit = Cockpit()
    began = collapse(cockpit)
    (rollback,) = cockpit.acts("collapse")
    assert rollback.step > began
    assert rollback.restored_to == began - 2  # The step before the first bad batch did the harm.
    assert (cockpit.knobs.lr, cockpit.knobs.kl_coef) == (0.5, 0.02)
    cockpit.observe(8, reward=0.8)
    assert f"rollback at step {rollback.step} worked" in cockpit.incidents[-1].message


def test_earlier_remedies_survive_a_restore():
    cockpit = Cockpit()
    cockpit.observe(8, reward=0.8)
    cockpit.observe(value_loss=0.1, reward=0.8)
    cockpit.observe(3, value_loss=500.0, reward=0.8)
    assert cockpit.knobs.algorithm == "grpo"
    cockpit.examine = lambda: replace(
        FINE, setback=Verdict("score_falling", 13, "alarm", "x", {}, 2)
    )
    cockpit.observe(score=0.1)
    assert cockpit.acts()[-1].restored_to == 1
    assert cockpit.knobs.algorithm == "grpo"


def test_trouble_that_returns_escalates_and_then_stops():
    cockpit = Cockpit(recovery={"max_rollbacks": 2})
    collapse(cockpit)
    collapse(cockpit, good_steps=0)
    collapse(cockpit, good_steps=0)
    first, second, last = cockpit.acts("collapse")
    assert second.restored_to < first.restored_to
    assert "was not enough" in second.message
    assert (second.knobs_after["lr"], last.action) == (0.25, "stop")


def test_held_out_prompts_that_still_improve_dismiss_an_alarm():
    cockpit = Cockpit()
    cockpit.examine = lambda: replace(FINE, improving=True)
    collapse(cockpit)
    assert not cockpit.acts("collapse")
    assert any("still improve" in incident.message for incident in cockpit.incidents)


def test_the_remedy_fits_the_cause():
    drifting, critic = Cockpit(), Cockpit()
    drifting.observe(8, repetition=0.0)
    drifting.observe(2, repetition=0.9)
    assert drifting.acts()[0].knobs_after == {"lr": 0.5, "kl_coef": 0.05}
    critic.observe(4, value_loss=0.1)
    critic.observe(value_loss=math.nan)
    assert [(i.action, i.knobs_after) for i in critic.acts()] == [
        ("rollback", {"algorithm": "grpo"})
    ]


def test_a_driver_is_asked_only_for_what_it_can_do():
    cockpit = Cockpit(Abilities())
    cockpit.observe(4, kl=0.2)
    collapse(cockpit)
    assert [(i.action, i.knobs_after) for i in cockpit.acts()] == [("stop", {})]


def test_observe_records_what_auto_would_do_and_off_records_nothing():
    observing, off = Cockpit(mode="observe"), Cockpit(mode="off")
    for cockpit in (observing, off):
        before = cockpit.knobs
        cockpit.guard(9.0)
        cockpit.observe(8, kl=0.2)
        collapse(cockpit)
        assert (cockpit.knobs, cockpit.acts(), cockpit.pilot.interventions) == (before, [], 0)
    assert {"undo", "adjust", "rollback"} <= {incident.would for incident in observing.incidents}
    assert not off.incidents


@given(st.integers(0, 10_000), st.integers(1, 59), st.sampled_from(["auto", "table", "observe"]))
def test_a_pilot_read_back_from_json_goes_on_exactly(seed, cut, mode):
    def flown(interrupt):
        rng, cockpit = random.Random(seed), Cockpit(mode=mode)
        for step in range(60):
            if step == interrupt:
                state = json.loads(json.dumps(cockpit.pilot.state_dict()))
                cockpit.pilot = Pilot(cockpit.config, EVERYTHING)
                cockpit.pilot.load_state_dict(state)
            reward = rng.random() / 10 + (0.8 if step % 30 < 22 else 0)
            cockpit.screen(reward=reward, reward_max=rng.choice([1.0] * 9 + [99.0]))
            cockpit.guard(rng.expovariate(100))
            cockpit.observe(reward=reward, kl=rng.random() / 3, entropy=rng.random())
        return cockpit.incidents

    assert flown(cut) == flown(None)
