"""Undo from a copy of the weights alone, and going on from a saved model."""

from dataclasses import replace

import pytest
import torch

from tests.learner.support import identical, make_learner, relative_gap, tensors, train
from trainer.errors import InputError


def flat(learner, prefix):
    return torch.cat([tensor.flatten() for tensor in tensors(learner, prefix).values()])


def retry(learner, weights_only):
    """A step, two that are far too large and are undone, the same at a good rate, and one more."""
    train(learner, 1)
    batch, before, good = (
        learner.collect(),
        learner.snapshot(weights_only=weights_only),
        learner.knobs,
    )
    weights = tensors(learner, "policy/weight")
    for lr in (10.0, 0.1):
        learner.set_knobs(replace(good, lr=lr))
        learner.update(batch, stop_kl=0.03)
        learner.restore(before)
        assert identical(tensors(learner, "policy/weight"), weights)
    assert (learner.knobs, learner.policy_step) == (good, 1)
    learner.update(batch)
    return before


@pytest.mark.parametrize(
    "settings",
    [{"algorithm": "grpo", "actor.weight_decay": 0.1}, {"actor.mini_batch_size": 3}],
    ids=["grpo", "ppo in mini-batches"],
)
def test_a_retry_from_the_weights_alone_is_the_retry_from_the_whole_state(settings):
    whole, light = make_learner(settings), make_learner(settings)
    start = flat(whole, "policy/weight")
    retry(whole, weights_only=False)
    copy = retry(light, weights_only=True)

    assert sum(tensor.nbytes for tensor in copy.tensors.values()) * 3 == light.snapshot_bytes
    assert light.snapshot().optimizer_steps == whole.snapshot().optimizer_steps
    moved = [flat(learner, "policy/weight") - start for learner in (light, whole)]
    assert relative_gap(*moved) < 1e-2
    assert relative_gap(flat(light, "policy/mean"), flat(whole, "policy/mean")) < 1e-2


def test_a_new_batch_after_an_undo_is_learned_from(tmp_path):
    learner = make_learner({"algorithm": "grpo"})
    start = tensors(learner, "policy/weight")
    learner.save(tmp_path, learner.snapshot(weights_only=True))
    train(learner, 1)
    learner.restore(learner.load_snapshot(tmp_path))
    assert identical(tensors(learner, "policy/weight"), start)
    moments = tensors(learner, "policy/mean")
    train(learner, 1)
    assert not identical(tensors(learner, "policy/mean"), moments)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_saved_model_is_loaded_into_the_policy_alone(tmp_path, lora_rank):
    settings = {"algorithm": "grpo", "model.lora_rank": lora_rank, "actor.lr": 1e-2}
    first, second = make_learner(settings), make_learner(settings)
    train(first, 2)
    first.save_model(tmp_path)
    assert second.evaluate("val").kl == pytest.approx(0, abs=1e-5)
    second.load_model(tmp_path)
    assert identical(tensors(second, "policy/weight"), tensors(first, "policy/weight"))
    assert second.evaluate("val") == first.evaluate("val")
    assert second.reference_intact() and not flat(second, "policy/mean").any()
    with pytest.raises(InputError, match="LoRA"):
        make_learner({**settings, "model.lora_rank": 4}).load_model(tmp_path)


def test_in_half_precision_a_step_that_moves_nothing_has_no_update_kl():
    learner = make_learner({"algorithm": "grpo", "model.dtype": "bfloat16", "actor.lr": 1e-30})
    assert train(learner, 1, measure_kl=True)[0].update_kl == 0
