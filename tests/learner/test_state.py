"""Snapshots, checkpoints, and measurements that must not disturb training."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.learner.support import identical, make_learner, tensors, train
from trainer.errors import InputError

STATEFUL = {
    "steps": 6,
    "kl.controller": "moving_average",
    "kl.horizon": 50,
    "kl.final_target": 0.01,
    "reward.normalize": True,
    "reward.clip": (-1, 1),
    "actor.lr_schedule": "cosine",
    "actor.mini_batch_size": 4,
    "actor.epochs": 2,
}
VARIANTS = {
    "ppo": {},
    "shared head": {"critic.shared": True, "critic.warmup_steps": 4},
    "grpo with lora": {"algorithm": "grpo", "model.lora_rank": 4, "advantage.filter_groups": True},
    "replay": {"rollout.engine": "replay"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_three_and_three_steps_equal_six(variant, tmp_path):
    values = STATEFUL | VARIANTS[variant]
    unbroken, resumed = make_learner(values), make_learner(values)
    train(unbroken, 3)
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    assert train(resumed, 3) == train(unbroken, 3)
    assert identical(tensors(resumed), tensors(unbroken))


def test_restore_is_exact_and_the_same_rollouts_can_be_tried_again():
    learner = make_learner(STATEFUL)
    train(learner, 2)
    rollouts, snapshot = learner.collect(), learner.snapshot()
    before, knobs = tensors(learner), learner.knobs
    first = learner.update(rollouts)
    after = tensors(learner)
    learner.set_knobs(replace(knobs, lr=1.0))
    train(learner, 1)

    learner.restore(snapshot)

    assert identical(tensors(learner), before)
    assert (learner.knobs, learner.policy_step) == (knobs, 2)
    assert replace(learner.update(rollouts), step_seconds=0) == replace(first, step_seconds=0)
    assert identical(tensors(learner), after)


def test_a_rate_set_after_a_restore_is_the_one_used():
    learner = make_learner({"actor.weight_decay": 0})
    rollouts, snapshot = learner.collect(), learner.snapshot()
    for lr in (1e-2, 1e-4):
        learner.restore(snapshot)
        learner.set_knobs(replace(learner.knobs, lr=lr))
        assert learner.update(rollouts).lr == lr
        now = tensors(learner, "policy/weight")
        # Adam's first step moves a weight by the rate, whatever its gradient.
        moved = max((now[name] - snapshot.tensors[name]).abs().max() for name in now)
        assert moved == pytest.approx(lr, rel=0.01)


def test_the_data_moves_on_after_a_restore():
    learner = make_learner()
    snapshot, first = learner.snapshot(), learner.collect()
    learner.restore(snapshot)
    assert learner.collect().sequences.prompts != first.sequences.prompts


def test_a_snapshot_is_a_copy_of_the_stated_size():
    learner = make_learner()
    kept, start = learner.snapshot(), tensors(learner)
    train(learner, 1)
    assert identical(kept.tensors, start)
    assert sum(tensor.nbytes for tensor in start.values()) == learner.snapshot_bytes


def test_a_finished_learner_frees_its_state_without_the_garbage_collector():
    learner = make_learner()
    train(learner, 1), learner.evaluate("val")
    snapshot = learner.snapshot()
    moments = learner._optimizers["policy"].tensors
    held = [weakref.ref(next(iter(one.values()))) for one in (moments, snapshot.tensors)]
    learner.close()
    del learner, snapshot, moments
    assert [ref() for ref in held] == [None, None]


def test_a_snapshot_survives_the_disk(tmp_path):
    learner = make_learner(STATEFUL)
    train(learner, 1)
    snapshot = learner.snapshot()
    train(learner, 1)
    learner.save(tmp_path, snapshot)
    read = learner.load_snapshot(tmp_path)
    assert learner.policy_step == 2
    assert identical(read.tensors, snapshot.tensors)
    assert (read.progress, read.optimizer_steps) == (snapshot.progress, snapshot.optimizer_steps)


def test_measuring_does_not_disturb_training():
    quiet, watched = make_learner(), make_learner()
    for _ in range(3):
        quiet.update(quiet.collect())
        watched.evaluate("val")
        rollouts = watched.collect()
        watched.snapshot()
        seen = watched.inspect(rollouts)
        signals = watched.update(rollouts, measure_kl=True)
        assert signals.update_kl > 0
        assert (seen.reward, seen.kl, seen.lr) == (signals.reward, signals.kl, signals.lr)
    assert identical(tensors(watched), tensors(quiet))


@pytest.mark.parametrize("damage", ["trainer.json", "shard-0-of-1.safetensors", "folder"])
def test_a_damaged_checkpoint_is_named_and_changes_nothing(damage, tmp_path):
    learner = make_learner()
    learner.save(tmp_path / "saved")
    train(learner, 1)
    before, file = tensors(learner), tmp_path / "saved" / damage
    if damage == "folder":
        shutil.rmtree(file.parent)
    else:
        file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="saved is incomplete or damaged"):
        learner.load(tmp_path / "saved")
    assert identical(tensors(learner), before)


def test_a_checkpoint_of_another_shape_is_refused(tmp_path):
    make_learner({"model.lora_rank": 2}).save(tmp_path)
    with pytest.raises(InputError, match="another model, LoRA rank"):
        make_learner({"model.lora_rank": 4}).load(tmp_path)


def test_a_changed_reference_is_noticed():
    learner = make_learner()
    train(learner, 1)
    assert learner.reference_intact()
    weight = next(learner.models.policy.reference.parameters()).view(-1)
    original = weight[0].clone()
    try:
        weight[0] = torch.nextafter(original, original + 1)
        assert not learner.reference_intact()
    finally:
        weight[0] = original


def test_the_saved_model_loads_with_the_trained_weights(tmp_path):
    learner = make_learner()
    train(learner, 1)
    learner.save_model(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).parameters()
    assert all(map(torch.equal, loaded, tensors(learner, "policy/weight").values()))
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token_id is not None
