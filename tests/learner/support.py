"""Learners on the `arithmetic` task, and ways to look inside them."""

from dataclasses import replace

import torch

from trainer.config import TrainerConfig
from trainer.inputs.setup import prepare
from trainer.learner import LocalLearner
from trainer.rewards.reward import Part, Reward
from trainer.tasks.defaults import TASKS

SMALL = {"data.batch_size": 6, "rollout.n": 4, "eval.prompts": 32, "actor.mini_batch_size": None}


def make_config(values=None, small=True):
    flat = {
        "task": "arithmetic",
        **TASKS["arithmetic"],
        **(SMALL if small else {}),
        **(values or {}),
    }
    nested = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return TrainerConfig.model_validate(nested)


def make_learner(values=None, scorer=None, small=True):
    """`scorer(prompts, texts)` replaces the task's reward."""
    config = make_config(values, small)
    setup = prepare(config)
    if scorer:
        setup = replace(setup, reward=Reward((Part("the test's reward", scorer),)))
    return LocalLearner(config, setup)


def train(learner, steps, **options):
    """Each step's signals, without the time that it took."""
    updates = (learner.update(learner.collect(), **options) for _ in range(steps))
    return [replace(signals, step_seconds=None) for signals in updates]


def tensors(learner, prefix=""):
    snapshot = learner.snapshot()
    return {name: t.clone() for name, t in snapshot.tensors.items() if name.startswith(prefix)}


def gradient(learner, owner="policy"):
    """After one update, Adam's first moment is the clipped gradient, scaled by 1 - beta."""
    return torch.cat([tensor.flatten() for tensor in tensors(learner, f"{owner}/mean").values()])


def relative_gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def identical(first, second):
    assert first
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
