"""What the supervisor promises, whichever trainer it drives."""

import json

import pytest

from autotune.verbs import steer
from tests.drivers.support import command, native, trl


@pytest.fixture(params=[native, trl, command])
def drive(request, tmp_path):
    events = tmp_path / "events"
    tell = {"notify.command": ["sh", "-c", 'cat >> "$0"; echo >> "$0"', str(events)]}

    def run(settings=None, **trouble):
        events.write_text("")
        ran = request.param(tmp_path / "run", tell | (settings or {}), **trouble)
        ran.events = [json.loads(line)["event"] for line in events.read_text().splitlines()]
        return ran

    return run


def has_each_step_once(ran):
    return [one.step for one in ran.folder.read_metrics()] == list(range(ran.result.steps + 1))


def test_a_run_that_is_cut_off_goes_on_and_ends_well(drive):
    first = drive(cut_off=True)
    assert (first.result, first.events) == (None, [])
    begun = first.folder.read_metrics()[:11]
    ran = drive()
    assert repr(ran.folder.read_metrics()[:11]) == repr(begun)
    assert has_each_step_once(ran)
    assert (ran.result.outcome, ran.result.healthy, ran.events) == ("completed", True, ["end"])
    assert ran.score > ran.result.initial_score + 0.1
    assert ran.result.seconds > 0 and "python" in ran.result.versions


def test_a_collapse_is_rolled_back_and_the_remedy_reaches_the_trainer(drive):
    ran = drive(collapse=True)
    (rollback,) = ran.incidents("rollback")
    assert 0 < rollback.restored_to < rollback.onset_step <= 21
    assert ran.lr <= rollback.knobs_after["lr"] < rollback.knobs_before["lr"]
    assert "actor.lr" in ran.result.settled
    metrics = ran.folder.read_metrics()
    assert has_each_step_once(ran)
    assert metrics[rollback.step + 1].policy_step <= metrics[rollback.restored_to].policy_step + 1
    assert (ran.result.outcome, ran.result.healthy) == ("completed", True)
    assert ran.events == ["rollback", "end"]
    assert ran.score > ran.result.initial_score + 0.1


def test_with_no_rollback_left_it_stops_and_leaves_an_earlier_healthy_model(drive):
    ran = drive({"watchdog.recovery.max_rollbacks": 0}, collapse=True)
    (stop,) = ran.incidents("stop")
    assert (ran.result.outcome, ran.result.reason) == ("stopped", stop.message)
    assert ran.result.healthy and 0 < ran.result.returned_step <= 20
    (returned,) = [one for one in ran.incidents("note") if one.rule == "returned_model"]
    assert f"the one from step {ran.result.returned_step}" in returned.message
    assert ran.score > ran.result.initial_score
    assert ran.events == ["stop", "end"]


def test_observing_a_collapse_changes_nothing_and_calls_it_unhealthy(drive):
    ran = drive({"watchdog.mode": "observe"}, collapse=True)
    result = ran.result
    assert {one.action for one in ran.folder.read_incidents()} == {"note"}
    assert {"rollback", "stop"} & {one.would for one in ran.folder.read_incidents()}
    assert (result.outcome, result.healthy, result.returned_step) == (
        "completed",
        False,
        result.steps,
    )
    assert (result.interventions, result.settled, ran.events) == (0, {}, ["end"])
    assert ran.score < result.initial_score


def test_a_change_and_a_stop_by_hand_are_recorded_and_survive_a_resume(drive):
    folder = drive(cut_off=True).folder
    steer.set_knobs(folder.path, None, ["actor.lr=2e-4"])
    ran = drive(stop_at=17)
    (changed,) = [one for one in ran.incidents("adjust") if one.rule == "user_set"]
    assert changed.knobs_after == {"lr": 2e-4} and changed.step <= 12
    assert ran.lr <= 2e-4 >= ran.result.settled["actor.lr"]
    assert [one.rule for one in ran.incidents("stop")] == ["user_stop"]
    assert (ran.result.status, ran.result.outcome) == ("stopped", "cancelled")
    assert 17 <= ran.result.steps <= 18 and has_each_step_once(ran)
    assert ran.result.healthy and ran.score > ran.result.initial_score
