"""The callback and the supervisor, on a real `GRPOTrainer`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from autotune import AutopilotCallback
from autotune.config.run_config import RunConfig
from autotune.outside.command.placeholders import Filler
from autotune.report.html import write_report
from autotune.store.run_folder import RunFolder
from examples import trl_grpo
from tests.drivers.support import grpo_trainer
from tests.outside.test_supervisor import eventually
from trainer.errors import InputError

EXAMPLES = Path(trl_grpo.__file__).parent
TOO_HIGH = 3e-2
PROGRAM = [sys.executable, "-c", "from autotune.cli.main import main; main()"]


def fly(trainer, settings=None, **options):
    callback = AutopilotCallback(trainer, settings)
    trainer.add_callback(callback)
    trainer.train(**options)
    return callback.result, RunFolder(Path(trainer.args.output_dir, "autotune"))


def score(trainer):
    trainer.evaluate()
    return trainer.state.log_history[-1]["eval_reward"]


def actions(folder):
    return [incident.action for incident in folder.read_incidents()]


def test_the_callback_saves_a_run_that_collapses_without_it(tmp_path):
    alone = grpo_trainer(tmp_path / "alone", learning_rate=TOO_HIGH)
    alone.train()
    guarded = grpo_trainer(tmp_path / "guarded", learning_rate=TOO_HIGH)
    result, folder = fly(guarded)
    assert score(alone) < result.initial_score / 2
    assert score(guarded) > result.initial_score + 0.2
    assert (result.status, result.healthy) == ("completed", True)
    assert "undo" in actions(folder)
    assert result.settled["actor.lr"] < TOO_HIGH / 5
    assert [record.step for record in folder.read_metrics()] == list(range(result.steps + 1))
    assert write_report(folder, tmp_path / "report.html").stat().st_size


def damage(trainer, step, times):
    """Ruins the weights between two steps, where the step guard cannot see it."""

    class Damage(trl_grpo.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step in range(step, step + 8 * times, 8):
                for weight in model.parameters():
                    weight.data.mul_(0.3)

    trainer.add_callback(Damage())
    return trainer


@pytest.mark.parametrize("memory_gb", [16, 1e-9], ids=["in memory", "on disk"])
def test_a_collapse_rolls_back_and_changes_beta_and_the_rate(tmp_path, memory_gb):
    trainer = damage(grpo_trainer(tmp_path), step=20, times=1)
    result, folder = fly(trainer, {"watchdog.snapshots.memory_gb": memory_gb})
    assert actions(folder).count("rollback") == 1
    assert trainer.beta > trainer.args.beta
    assert trainer.optimizer.param_groups[0]["lr"] < trainer.args.learning_rate
    assert result.healthy and score(trainer) > result.initial_score + 0.2


def test_with_no_rollback_left_it_stops_and_leaves_a_good_model(tmp_path):
    trainer = damage(grpo_trainer(tmp_path, beta=0.0), step=20, times=1)
    result, _ = fly(trainer, {"watchdog.recovery.max_rollbacks": 0})
    assert (result.status, result.healthy) == ("stopped", True)
    assert trainer.state.global_step < 40
    assert score(trainer) > result.initial_score


def test_a_copy_of_the_weights_alone_serves_to_undo(tmp_path):
    trainer = grpo_trainer(tmp_path, learning_rate=TOO_HIGH, max_steps=10)
    result, folder = fly(trainer, {"watchdog.guard.max_copy_gb": 1e-9})
    assert "undo" in actions(folder) and result.healthy


def test_without_a_copy_a_step_that_is_far_too_large_rolls_back(tmp_path):
    trainer = grpo_trainer(tmp_path, learning_rate=TOO_HIGH, max_steps=10)
    result, folder = fly(trainer, {"watchdog.guard.form": "early_stop"})
    assert "rollback" in actions(folder) and "undo" not in actions(folder)
    assert result.healthy and result.score > result.initial_score


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tmp_path):
    trainer = grpo_trainer(tmp_path, max_steps=10)
    weight = next(trainer.model.parameters())
    weight.register_hook(lambda grad: grad * torch.nan if trainer.state.global_step == 4 else grad)
    result, folder = fly(trainer)
    assert "non_finite" in [incident.rule for incident in folder.read_incidents()]
    assert result.healthy and weight.isfinite().all()


def test_observing_changes_nothing(tmp_path):
    alone = grpo_trainer(tmp_path / "alone", learning_rate=TOO_HIGH, max_steps=12)
    alone.train()
    watched = grpo_trainer(tmp_path / "watched", learning_rate=TOO_HIGH, max_steps=12)
    result, folder = fly(watched, {"watchdog.mode": "observe"})
    assert all(map(torch.equal, alone.model.parameters(), watched.model.parameters()))
    assert set(actions(folder)) == {"note"}
    assert not result.healthy


def test_a_resumed_trainer_goes_on_with_its_records_and_its_rate(tmp_path):
    saving = {"learning_rate": TOO_HIGH, "save_strategy": "steps", "save_steps": 4, "max_steps": 8}
    fly(grpo_trainer(tmp_path, **saving))
    again = grpo_trainer(tmp_path, **saving)
    result, folder = fly(again, resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    metrics = folder.read_metrics()
    assert [record.step for record in metrics] == list(range(result.steps + 1))
    assert metrics[-1].policy_step == 8
    assert max(record.lr for record in metrics[-4:]) < TOO_HIGH / 5


def test_other_trainers_and_other_settings_are_refused(tmp_path):
    with pytest.raises(InputError, match="GRPOTrainer"):
        AutopilotCallback(object())
    with pytest.raises(InputError, match="come from the trainer"):
        AutopilotCallback(grpo_trainer(tmp_path), {"actor.lr": 1e-3})


def test_adapters_and_reused_rollouts_are_guarded_too(tmp_path):
    changes = {"learning_rate": 0.3, "max_steps": 8, "num_iterations": 2}
    changes |= {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 2}
    adapters = LoraConfig(r=4, target_modules="all-linear")
    result, folder = fly(grpo_trainer(tmp_path, adapters, **changes))
    assert "undo" in actions(folder)
    assert result.healthy and result.score > result.initial_score / 2


@pytest.mark.parametrize("cramped", [0, 1])
def test_two_processes_stay_alike_though_one_is_short_of_disk(tmp_path, cramped):
    port = Filler(RunConfig()).text("{port}")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.peers.replica"]
    subprocess.run([*launcher, tmp_path, str(cramped)], check=True, timeout=600)
    folder = RunFolder(tmp_path / "autotune")
    assert {"undo", "rollback"} <= set(actions(folder)) and folder.read_result().healthy
    assert ("snapshots" in [one.rule for one in folder.read_incidents()]) == (cramped == 0)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["state"].equal(second["state"])
    assert first["every_steps"] == second["every_steps"] > 2


def autotune(*arguments):
    done = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_command_that_collapses_is_restarted_at_a_lower_rate(tmp_path):
    settings = ["actor.lr=1e-2", "tracking=[]"]
    autotune("train", EXAMPLES / "trl_run.yaml", *settings, "--out", tmp_path)
    folder = RunFolder(tmp_path)
    result = folder.read_result()
    assert "rollback" in actions(folder)
    assert folder.read_metrics()[-1].lr <= 1e-2 / 2 ** actions(folder).count("rollback")
    assert result.healthy and result.score > result.initial_score + 0.1


def test_an_interrupted_command_resumes_from_trls_checkpoint(tmp_path):
    arguments = ["train", EXAMPLES / "trl_run.yaml", "steps=30", "tracking=[]", "--out", tmp_path]
    folder = RunFolder(tmp_path)
    with subprocess.Popen([*PROGRAM, *arguments]) as first:
        eventually(lambda: len(folder.read_metrics()) > 12 or first.poll() is not None, 600)
        first.terminate()
    assert first.returncode == 143
    autotune(*arguments)
    assert [(r.step, r.policy_step) for r in folder.read_metrics()] == [(n, n) for n in range(31)]
    assert not (tmp_path / "trainer" / "2" / "checkpoint-10").exists()
    assert folder.read_result().healthy


def test_a_command_sweep_finishes(tmp_path):
    settings = ["steps=20", "tracking=[]", "--trials", 3]
    autotune("sweep", EXAMPLES / "trl_sweep.yaml", *settings, "--study", tmp_path)
    status = json.loads(autotune("status", tmp_path, "--json"))
    assert [trial["state"] in ("complete", "pruned") for trial in status["trials"]] == [True] * 3
    assert status["best"]["healthy"] and status["best"]["score"] > 0.4
