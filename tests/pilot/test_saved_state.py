"""The pilot's state as earlier releases wrote it."""

from dataclasses import asdict

import pytest

from autotune.pilot.pilot import migrated
from autotune.run.gate import GateState
from tests.pilot.support import Cockpit

KNOBS = asdict(Cockpit().knobs)
ISSUED = {"configured": KNOBS, "touched": ["kl_coef", "lr"], "interventions": 7, "noted": {"a": 4}}
GUARD = {"lr_ceiling": 0.5, "rates": [0.5, 0.4]}
GATE = {"reward_range": [0.0, 1.0], "suspicion": {"rule": "reward_jump", "step": 25, "clip": None}}
REST = {"rollbacks": 2, "coef_factor": 1.5}


@pytest.mark.parametrize(
    "saved",
    [
        {"memory": ISSUED | GUARD | GATE | REST | {"long_stride": True, "probations": []}},
        {"issued": ISSUED, "guard": GUARD, "gate": GATE, "recovery": REST, "tuner": {"rate": 0.1}},
    ],
    ids=["one record", "many parts"],
)
def test_each_part_finds_its_own(saved):
    pilot = Cockpit().pilot
    saved = saved | {"watchdog": pilot.state_dict()["watchdog"]}
    pilot.load_state_dict(saved)
    now = {name: value for part in pilot.state_dict().values() for name, value in part.items()}
    assert now.items() >= (ISSUED | GUARD | REST | {"overruled": True}).items()
    assert GateState(**migrated(saved)["gate"]).model_dump(mode="json").items() >= GATE.items()
