import random

from autotune.run.rollouts import MOST_STEPS, RolloutLog
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident
from tests.pilot.support import fly, small
from trainer.interface import TrainingResponse


def response(reward, text="a"):
    return TrainingResponse("p", text, reward, {}, None, 0, False)


def test_a_long_run_keeps_every_part_its_extremes_and_its_incidents_within_bounds(tmp_path):
    folder, rng = RunFolder(tmp_path), random.Random(0)
    log = RolloutLog(folder)
    for step in range(1, 2001):
        if step == 703:
            alarm = {"rule": "collapse", "action": "rollback", "message": "", "severity": "alarm"}
            folder.append_incident(Incident(step=step, onset_step=683, **alarm))
            log.mark(folder.read_incidents()[-1])
        if step == 1200:
            log = RolloutLog(folder)  # a resume
        extreme = {331: [response(9.0)], 919: [response(-9.0)]}.get(step, [])
        log.record(step, [response(rng.random()) for _ in range(16)] + extreme)
    kept = folder.read_rollouts()
    steps = [one.step for one in kept]
    assert steps == sorted(steps) and len(set(steps)) <= MOST_STEPS
    assert {step // 40 for step in steps} == set(range(51)) and {1, 2000} <= set(steps)
    assert {*range(680, 687), *range(700, 707)} <= set(steps)
    assert steps.count(703) == 3 * steps.count(702) == 12
    assert {(9.0, "best"), (-9.0, "worst")} <= {(one.reward, one.pick) for one in kept}


def test_a_long_response_keeps_both_its_ends(tmp_path):
    RolloutLog(RunFolder(tmp_path)).record(1, [response(None, "First" + "x" * 10**6 + "42")])
    (one,) = RunFolder(tmp_path).read_rollouts()
    assert one.response[:5] + one.response[-2:] == "First42" and len(one.response) < 4100


def test_our_trainer_records_what_it_learned_from(tmp_path):
    folder = fly(small(steps=3), tmp_path)
    for signals in folder.read_metrics()[1:]:
        kept = [one for one in folder.read_rollouts() if one.step == signals.step]
        assert (kept[0].reward, kept[-1].reward) == (signals.reward_max, signals.reward_min)
        assert all(one.advantage is not None and "+" in one.prompt for one in kept)
