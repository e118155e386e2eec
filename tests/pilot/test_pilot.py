"""What each mode does about what the watchdog says."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.pilot.actions import Abilities
from autotune.pilot.pilot import Pilot
from autotune.watchdog.verdict import Verdict
from tests.pilot.support import COMPARING, EVERYTHING, Cockpit
from trainer.knobs import Knobs

SETBACK = Verdict("score_falling", 13, "alarm", "the score fell", {}, 2)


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


def test_auto_raises_the_coefficient_by_half_up_to_a_ceiling_then_relaxes():
    cockpit = Cockpit()
    cockpit.observe(60, kl=0.17)
    raises = cockpit.acts("kl_high")
    assert [i.step for i in raises] == [4, 8, 12]
    assert raises[0].message == (
        "Mean KL was 0.17, above 0.15; raised the KL coefficient from 0.01 to 0.015."
    )
    assert cockpit.pilot.settled(cockpit.knobs) == {"kl.coef": pytest.approx(0.01 * 1.5**3)}
    cockpit.observe(80, kl=0.05)
    assert cockpit.knobs.kl_coef == pytest.approx(0.01)


@pytest.mark.parametrize("mode", ["auto", "table"])
def test_a_coefficient_of_zero_stays_zero(mode):
    cockpit = Cockpit(knobs=Knobs(lr=1.0, kl_coef=0.0), mode=mode)
    cockpit.observe(8, kl=0.2)
    cockpit.observe(8, kl=0.4)
    collapse(cockpit)
    assert cockpit.knobs.kl_coef == 0 and cockpit.acts("kl_high") == []


@pytest.mark.parametrize("reward", [lambda step: min(step / 40, 1), lambda step: 0.0])
def test_neither_a_breach_nor_a_lack_of_gain_slows_a_run_or_rolls_it_back(reward):
    cockpit = Cockpit()
    for step in range(80):
        breaches = {"kl": 0.44, "entropy": 0.05, "kl_variance": 0.2, "reward_variance": 3.0}
        cockpit.observe(reward=reward(step), **breaches)
    assert {incident.rule for incident in cockpit.acts()} == {"kl_high"}
    assert {"kl_critical", "collapse", "entropy_low"} <= {i.rule for i in cockpit.incidents}


def test_one_success_and_then_none_is_no_collapse():
    cockpit = Cockpit()
    for step in range(60):
        cockpit.observe(reward=(step in (3, 20, 21)) / 64)
    assert not cockpit.acts()


@pytest.mark.parametrize(("kl", "noted"), [(0.6, False), (1.2, True)])
def test_the_table_does_not_object_to_a_kl_that_hold_keeps(kl, noted):
    cockpit = Cockpit(knobs=Knobs(lr=1.0, kl_coef=0.01, kl_controller="hold", kl_target=0.5))
    cockpit.observe(20, kl=kl)
    assert not cockpit.acts() and bool(cockpit.incidents) is noted


def test_a_rollback_goes_to_before_the_onset_and_takes_smaller_steps():
    cockpit = Cockpit()
    began = collapse(cockpit)
    (rollback,) = cockpit.acts("collapse")
    assert rollback.step > began
    assert rollback.restored_to == began - 2  # The step before the first bad batch did the harm.
    assert (cockpit.knobs.lr, cockpit.knobs.kl_coef) == (0.5, 0.01)
    assert cockpit.train(lambda lr: 1e-4, steps=10) == 0.5


def test_earlier_remedies_survive_a_restore():
    cockpit = Cockpit(COMPARING)
    cockpit.observe(8, reward=0.8)
    cockpit.observe(value_loss=0.1, reward=0.8)
    cockpit.observe(3, value_loss=500.0, reward=0.8)
    assert cockpit.knobs.algorithm == "grpo"
    cockpit.observe(score=0.1, setback=SETBACK)
    assert cockpit.acts()[-1].restored_to == 1
    assert cockpit.knobs.algorithm == "grpo"


def test_trouble_that_returns_escalates_and_then_stops():
    cockpit = Cockpit(recovery={"max_rollbacks": 2})
    collapse(cockpit)
    collapse(cockpit, good_steps=0)
    collapse(cockpit, good_steps=0)
    first, second, last = cockpit.acts("collapse")
    assert second.restored_to < first.restored_to
    assert (second.knobs_after["lr"], last.action) == (0.25, "stop")


def test_where_models_can_be_compared_an_alarm_alone_changes_nothing():
    cockpit = Cockpit(COMPARING)
    collapse(cockpit)
    assert not cockpit.acts()
    assert any("no earlier model is clearly better" in one.message for one in cockpit.incidents)


def test_a_driver_is_asked_only_for_what_it_can_do():
    cockpit = Cockpit(Abilities())
    cockpit.observe(4, kl=0.2)
    collapse(cockpit)
    assert [(i.action, i.knobs_after) for i in cockpit.acts()] == [("stop", {})]


def test_observe_records_what_auto_would_do_and_off_records_nothing():
    observing, off = Cockpit(mode="observe"), Cockpit(mode="off")
    for cockpit in (observing, off):
        before = cockpit.knobs
        cockpit.train(lambda lr: 9.0)
        cockpit.observe(8, kl=0.2)
        collapse(cockpit)
        assert (cockpit.knobs, cockpit.acts(), cockpit.pilot.memory.interventions) == (
            before,
            [],
            0,
        )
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
            cockpit.train(lambda lr: lr * lr * rng.expovariate(30))
            cockpit.observe(reward=reward, kl=rng.random() / 3, entropy=rng.random())
        return cockpit.incidents, cockpit.sizes

    assert flown(cut) == flown(None)
