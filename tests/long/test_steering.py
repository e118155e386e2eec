"""`set` and `stop`, typed at a sweep and at a trial that Ray runs."""

import subprocess
import sys

from autotune.store.study_folder import StudyFolder
from autotune.verbs import steer
from tests.outside.test_supervisor import eventually
from tests.search.processes import Sweep, assert_whole

PROGRAM = [sys.executable, "-c", "from autotune.cli.main import main; main()"]
SPACE = """
base: {task: arithmetic, steps: 2000, data.batch_size: 8, eval.prompts: 64, tracking: []}
trials: 1
baselines: []
parameters:
  actor.lr: {low: 5e-4, high: 1e-3, log: true}
"""


def autotune(*arguments):
    return subprocess.run([*PROGRAM, *arguments], check=True, capture_output=True, text=True)


def test_a_stopped_sweep_loses_no_step_and_is_resumed(tmp_path):
    (tmp_path / "space.yaml").write_text(SPACE.replace("steps: 2000", "steps: 60"))
    study, arguments = StudyFolder(tmp_path / "study"), ("space.yaml", "--study", "study")
    with Sweep(tmp_path, *arguments) as sweep:
        assert sweep.wait_for(lambda: study.run(0).last_step() > 0)
        steer.stop(study.path, None)
        asked_at = study.run(0).last_step()
        assert sweep.wait() == 130 and "Stopped by `autotune stop`" in sweep.output
        assert not sweep.survivors()
    assert asked_at <= study.run(0).checkpoints.read().step == study.run(0).last_step() < 60
    with Sweep(tmp_path, *arguments) as sweep:
        assert sweep.wait() == 0
    assert assert_whole(study.path, 1)[0].steps == 60


def test_a_trial_is_changed_and_stopped_within_a_step_and_can_be_gone_on_from(tmp_path):
    (tmp_path / "space.yaml").write_text(SPACE)
    study = StudyFolder(tmp_path / "study")
    run, trial = study.run(0), (study.path, "--trial", "0")
    command = [*PROGRAM, "sweep", tmp_path / "space.yaml", "--study", study.path]
    with subprocess.Popen(command) as sweep:
        try:
            eventually(lambda: run.last_step() > 3 or sweep.poll() is not None, 900)
            autotune("set", *trial, "actor.lr=1e-4")
            set_by = run.last_step() + 2
            eventually(lambda: run.last_step() >= set_by, 600)
            autotune("stop", *trial)
            stopped_by = run.last_step() + 1
            assert sweep.wait(900) == 0
        finally:
            sweep.terminate()
    result = run.read_result()
    assert (result.outcome, result.settled["actor.lr"]) == ("cancelled", 1e-4)
    assert run.read_metrics()[set_by].lr == 1e-4 and result.steps <= stopped_by
    more = f"steps={result.steps + 1}"
    said = autotune("train", "--from", study.path, more, "--out", tmp_path / "more").stdout
    assert "from its model alone" in said
