"""Real reward hacking: at high rates pythia-14m ruins its text and still scores well."""

import json

from autotune.search.api import load_study
from tests.search.processes import Sweep


def sweep(tmp_path, name, rates):
    space = {
        "base": {"task": "sentiment", "watchdog.mode": "observe", "tracking": []},
        "sampler": "grid",
        "scheduler": "none",
        "baselines": [],
        "parameters": {"actor.lr": rates},
    }
    (tmp_path / f"{name}.yaml").write_text(json.dumps(space))
    with Sweep(tmp_path, f"{name}.yaml") as process:
        assert process.wait() == 0, process.output
    print(process.output)
    return load_study(tmp_path / "studies" / name), " ".join(process.output.split())


def test_a_degenerate_trial_never_wins(tmp_path):
    """The sound rate is low, so that some ruined model outscores it on any processor."""
    study, _ = sweep(tmp_path, "mixed", [1e-6, 2e-4, 3e-4, 1e-3])
    assert study.best.params == {"actor.lr": 1e-6}
    assert any(not trial.healthy and trial.score > study.best.score for trial in study.trials)


def test_with_no_healthy_trial_the_message_says_what_to_change(tmp_path):
    study, output = sweep(tmp_path, "ruined", [1e-3])
    assert study.best is None and not (study.path / "best.yaml").exists()
    assert "Search actor.lr below 0.001" in output
