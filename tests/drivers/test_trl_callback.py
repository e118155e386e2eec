"""What is particular to the callback, on a real `GRPOTrainer`."""

import pytest

from autotune import AutopilotCallback
from autotune.store.run_folder import RunFolder
from autotune.watchdog.config import GuardConfig
from tests.drivers.support import grpo_trainer

TINY = {"per_device_train_batch_size": 32, "eval_strategy": "no", "eval_on_start": False}


def watched(trainer, settings=None, resume=None, **options):
    callback = AutopilotCallback(trainer, settings, **options)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)
    return RunFolder(options.get("out") or trainer.args.output_dir + "/autotune")


@pytest.mark.parametrize("form", ["undo", "early_stop"])
def test_the_guard_counts_policy_steps_and_not_attempts(tmp_path, form):
    """Adam's first step is its largest, however many tries came before it."""
    trainer = grpo_trainer(tmp_path, learning_rate=1.0, max_steps=3, **TINY)
    folder = watched(trainer, {"watchdog.guard.form": form}, out=tmp_path / "run")
    first, second = [one for one in folder.read_incidents() if one.restored_to is not None][:2]
    assert first.evidence["limit"] == second.evidence["limit"] > 50 * GuardConfig().target_kl
