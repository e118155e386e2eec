"""The pilot's state as release 0.1.0 wrote it."""

from dataclasses import asdict

from tests.pilot.support import Cockpit

KNOBS = asdict(Cockpit().knobs)
ROLLBACK = {"rule": "collapse", "step": 20, "due_step": 28, "restored_to": 14}
UNUSED = {"signal": None, "sign": 1, "before": 0.0, "previous": None, "knobs": []}
ADJUSTMENT = {"rule": "kl_high", "step": 24, "due_step": 32, "signal": "kl", "sign": -1}
ADJUSTMENT |= {"before": 0.3, "previous": KNOBS, "knobs": ["kl_coef"]}
SHARED = {
    "configured": KNOBS,
    "touched": ["kl_coef", "lr"],
    "interventions": 7,
    "noted": {"kl_low": 4},
    "quiet_until": {"kl_high": 32},
    "rollbacks": 2,
    "coef_factor": 1.5,
    "lr_ceiling": 0.5,
    "first_update": 3,
    "retries": 1,
    "rates": [0.5, 0.4],
    "last_update_kl": 0.02,
    "reward_range": [0.0, 1.0],
    "suspicion": {"rule": "reward_jump", "step": 25, "clip": None},
    "trusted_rewards": [[24, 0.6]],
    "known_rewards": [[0.0, 1.0]],
}


def test_each_part_finds_its_own_in_the_one_record():
    pilot = Cockpit().pilot
    probations = [ROLLBACK | UNUSED, ADJUSTMENT | {"restored_to": None}]
    memory = SHARED | {"long_stride": True, "probations": probations}
    pilot.load_state_dict({"memory": memory, "watchdog": pilot.state_dict()["watchdog"]})
    now = {name: value for part in pilot.state_dict().values() for name, value in part.items()}
    moved = {"last_was_large": True, "probation": ROLLBACK, "probations": [ADJUSTMENT]}
    assert {name: now[name] for name in SHARED | moved} == SHARED | moved
    assert pilot.holds
    assert "held to the end" in pilot.conclude(26)[0].incident.message
