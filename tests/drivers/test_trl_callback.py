"""What is particular to the callback, on a real `GRPOTrainer`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback
from trl import GRPOTrainer

from autotune import AutopilotCallback
from autotune.store.run_folder import RunFolder
from examples.trl_grpo import KeepNewRate, exact
from tests.drivers.support import before_steps, grpo_trainer, ruin, trl_score
from trainer.errors import InputError

TINY = {"per_device_train_batch_size": 32, "eval_strategy": "no", "eval_on_start": False}


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def watched(trainer, settings=None, resume=None, **options):
    callback = AutopilotCallback(trainer, settings, **options)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)
    return RunFolder(options.get("out") or Path(trainer.args.output_dir, "autotune"))


@pytest.mark.parametrize(("form", "action"), [("undo", "undo"), ("early_stop", "rollback")])
def test_a_ruinous_rate_is_cut_and_the_incident_gives_the_rate_in_force(tmp_path, form, action):
    trainer = grpo_trainer(tmp_path, learning_rate=1.0, max_steps=3, **TINY)
    folder = watched(trainer, {"watchdog.guard.form": form}, out=tmp_path / "run")
    first, metrics = folder.read_incidents()[0], folder.read_metrics()
    assert (first.step, first.action, first.knobs_before) == (1, action, {"lr": 1.0})
    assert action == "rollback" or first.knobs_after["lr"] == pytest.approx(metrics[0].lr)
    assert metrics[-1].lr < 0.01


def test_vllm_is_given_the_returned_model_and_a_synced_reference_goes_back_too(tmp_path):
    changes = {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 32}
    trainer, seen = grpo_trainer(tmp_path, per_device_train_batch_size=64, **changes), {}

    def work(step, model):
        seen[step] = weights(model), weights(trainer.ref_model)
        if step == 20:
            ruin(model)

    class Engine(TrainerCallback):
        """Stands in for vLLM, which needs a GPU, once nothing is left to generate."""

        def on_train_end(self, *_, **__):
            trainer.use_vllm, trainer.vllm_generation = True, self

        def sync_weights(self):
            seen["engine"] = weights(trainer.model)

    before_steps(trainer, work).add_callback(Engine())
    folder = watched(trainer, {"watchdog.recovery.max_rollbacks": 0}, out=tmp_path / "run")
    model, reference = seen[folder.read_metrics()[folder.read_result().returned_step].policy_step]
    assert weights(trainer.model).equal(model) and seen["engine"].equal(model)
    assert weights(trainer.ref_model).equal(reference) and not reference.equal(seen[0][1])


def test_a_moved_checkpoint_resumes_into_a_new_folder_with_its_records_and_its_rate(tmp_path):
    changes = {"learning_rate": 3e-2, "save_strategy": "steps", "save_steps": 3, **TINY}
    first = watched(grpo_trainer(tmp_path / "a", max_steps=3, **changes)).read_incidents()
    moved = shutil.move(tmp_path / "a" / "checkpoint-3", tmp_path / "kept")
    shutil.rmtree(tmp_path / "a")
    folder = watched(grpo_trainer(tmp_path / "b", max_steps=5, **changes), resume=str(moved))
    metrics = folder.read_metrics()
    assert [one.step for one in metrics] == list(range(1, folder.read_result().steps + 1))
    assert folder.read_incidents()[0] == first[0] and first[0].action == "undo"
    assert metrics[-1].policy_step == 5 and max(one.lr for one in metrics[-2:]) < 3e-2 / 3


def test_components_validation_sets_and_responses_reach_the_folder(tmp_path):
    def brief(completions, **_):
        return [-len(text) / 10 for text in completions]

    given = grpo_trainer(tmp_path, per_device_train_batch_size=32, max_steps=4, eval_steps=2)
    held_out = {"one": given.eval_dataset.select(range(32)), "two": given.eval_dataset.skip(200)}
    trainer = GRPOTrainer(
        given.model.name_or_path, [exact, brief], given.args, given.train_dataset, held_out
    )
    folder = watched(trainer)
    metrics, rollouts = folder.read_metrics(), folder.read_rollouts()
    validated = [one for one in metrics if one.score is not None]
    assert [one.policy_step for one in validated] == [0, 2, 4]
    for one in validated:
        assert one.score == pytest.approx((one.named["score/one"] + one.named["score/two"]) / 2)
    last = metrics[-1]
    assert last.reward == pytest.approx(last.named["reward/exact"] + last.named["reward/brief"])
    assert rollouts[-1].step == last.step and rollouts[-1].pick == "worst"
    for one in rollouts:
        right = float(one.response == str(sum(map(int, re.findall(r"\d+", one.prompt)))))
        assert one.components == pytest.approx({"exact": right, "brief": -len(one.response) / 10})
        assert one.reward == pytest.approx(sum(one.components.values()), abs=1e-6)


@pytest.mark.parametrize("changes", [{}, {"warmup_steps": 4}, {"num_iterations": 2}], ids=str)
def test_the_callback_finds_a_rate_from_one_far_too_low(tmp_path, changes):
    trainer = grpo_trainer(tmp_path, learning_rate=1e-7, max_steps=20, **changes)
    callback = AutopilotCallback(trainer, {"actor.lr": "auto"})
    trainer.add_callback(callback)
    trainer.train()
    result = callback.result
    assert result.healthy and trl_score(trainer) > result.initial_score + 0.1
    assert 1e-4 < result.settled["actor.lr"] < 5e-3


def test_the_callback_refuses_a_rate_that_it_cannot_tune(tmp_path):
    trainer = grpo_trainer(tmp_path, lr_scheduler_type="reduce_lr_on_plateau")
    trainer.remove_callback(KeepNewRate)
    with pytest.raises(InputError, match="the rest come from the trainer"):
        AutopilotCallback(trainer, {"actor.lr": 1e-3})
    trainer.add_callback(callback := AutopilotCallback(trainer, {"actor.lr": "auto"}))
    with pytest.raises(InputError, match="needs one of transformers' schedules"):
        trainer.train()
    callback.close()
