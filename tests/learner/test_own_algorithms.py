"""The other estimators and losses in a learner, and those from a user's file."""

from dataclasses import replace
from pathlib import Path

import pytest

from autotune.config.loading import load_run_config
from tests.learner.support import (
    gradient,
    identical,
    make_config,
    make_learner,
    relative_gap,
    tensors,
    train,
)
from trainer.algorithms.registry import algorithm_named
from trainer.errors import InputError
from trainer.inputs.check import check_inputs

EXAMPLES = Path(__file__).parents[2] / "examples"
OFF_POLICY = {"algorithm": "grpo", "kl.placement": "loss", "actor.epochs": 2, "actor.lr": 3e-3}
OWN = """\
import torch
from trainer.algorithms import base
from trainer.algorithms.advantages import gae, rloo
from trainer.algorithms.base import needs_groups, needs_groups as renamed
from trainer.algorithms.losses import clip

def raises(inputs):
    return 1 / 0

@needs_groups
def grouped(inputs):
    advantages = rloo.estimate(inputs).advantages_BT[:, :1]
    inputs.mask_BT.zero_()
    return advantages

@base.needs_critic
def with_critic(inputs):
    return gae.estimate(inputs)

@base.needs_critic
def no_returns(inputs):
    return inputs.values_BT

@renamed
def hidden_need(inputs):
    return inputs.rewards_BT

def flat(inputs):
    return inputs.rewards_BT.sum(1)

def infinite(inputs):
    return inputs.rewards_BT / 0

def clipped(inputs):
    return clip.policy_loss(inputs)

def summed(inputs):
    return inputs.logprobs.sum()

def detached(inputs):
    return inputs.advantages

def paper_gspo(inputs):
    gaps = (inputs.logprobs - inputs.old_logprobs) * inputs.mask
    ratio = (gaps.sum(1, keepdim=True) / inputs.mask.sum(1, keepdim=True)).exp()
    advantage = inputs.advantages[:, :1]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own code.py"
    path.write_text(OWN)
    return path


def trained(values):
    learner = make_learner(values)
    return learner, train(learner, 1)[0]


@pytest.mark.parametrize(("name", "built_in"), [("grouped", "rloo"), ("with_critic", "ppo")])
def test_an_estimator_from_a_file_trains_as_the_built_in_one(own, name, built_in):
    ours, theirs = (trained({"algorithm": one})[0] for one in (f"{own}:{name}", built_in))
    assert identical(tensors(ours), tensors(theirs))


@pytest.mark.parametrize(("name", "built_in"), [("clipped", "clip"), ("paper_gspo", "gspo")])
def test_a_loss_from_a_file_has_the_gradient_of_the_built_in_one(own, name, built_in, monkeypatch):
    every_group = {"advantage.skip_equal_groups": False}  # as under a loss from a file
    theirs, expected = trained(OFF_POLICY | every_group | {"actor.loss": built_in})
    # Micro-batches of a few responses, and chunks of the output layer that end inside them.
    monkeypatch.setattr(
        "trainer.models.head.Head._chunks",
        lambda _, tokens: [slice(start, min(start + 5, tokens)) for start in range(0, tokens, 5)],
    )
    ours, signals = trained(OFF_POLICY | {"actor.loss": f"{own}:{name}", "model.max_tokens": 40})
    assert relative_gap(gradient(ours), gradient(theirs)) < 1e-3
    assert signals.policy_loss == pytest.approx(expected.policy_loss, abs=1e-4)
    assert expected.clip_fraction > 0
    assert signals.clip_fraction == pytest.approx(expected.clip_fraction * (built_in == "clip"))


def test_each_loss_has_the_same_first_gradient_and_then_its_own():
    def gradients(epochs):
        values = OFF_POLICY | {"actor.epochs": epochs}
        losses = "clip", "gspo", "cispo", f"{EXAMPLES}/own_loss.py:gated"
        return [gradient(trained(values | {"actor.loss": loss})[0]) for loss in losses]

    first, *others = gradients(1)
    assert all(relative_gap(other, first) < 1e-3 for other in others)
    first, *others = gradients(2)
    assert all(relative_gap(other, first) > 1e-2 for other in others)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("algorithm", "raises", "raised ZeroDivisionError on line 8"),
        ("algorithm", "missing", "the file defines raises, grouped"),
        ("algorithm", "flat", r"responses × tokens.* shape \(24,\)"),
        ("algorithm", "infinite", "not finite"),
        ("algorithm", "no_returns", "has a critic"),
        ("algorithm", "hidden_need", "`@needs_groups`, by that name"),
        ("actor.loss", "summed", r"shape \(\)"),
        ("actor.loss", "detached", "no gradient"),
    ],
)
def test_a_faulty_function_is_named_with_its_fault(own, key, name, message):
    with pytest.raises(InputError, match=f"{key}: .*own code.py:{name} .*{message}"):
        trained({key: f"{own}:{name}"})


def test_a_missing_or_broken_file_is_found_before_launch(tmp_path):
    config = make_config({"actor.loss": f"{tmp_path}/loss.py:loss"})
    with pytest.raises(InputError, match=r"actor\.loss: .* cannot be read"):
        check_inputs(config)
    (tmp_path / "loss.py").write_text("def loss(:")
    with pytest.raises(InputError, match=r"not valid Python.*line 1"):
        check_inputs(config)


def test_a_config_finds_the_file_beside_it_and_knows_what_it_needs(own):
    path = own.parent / "run.yaml"
    path.write_text("task: sentiment\nalgorithm: own code.py:grouped\n")
    config = load_run_config(path)
    assert (config.algorithm, config.rollout.n) == (f"{own}:grouped", 8)
    with pytest.raises(InputError, match="`grouped` compares the responses"):
        load_run_config(path, {"rollout.n": 1})
    (own.parent / "grpo").mkdir()
    path.write_text("task: sentiment\nalgorithm: grpo\n")
    assert load_run_config(path).algorithm == "grpo"
    with pytest.raises(InputError, match=r"set `actor\.loss: gspo`"):
        load_run_config(path, {"algorithm": "gspo"})


def test_a_run_resumes_after_its_file_has_moved_and_keeps_a_fallback(own, tmp_path):
    moved = tmp_path / "moved.py"
    moved.write_text(OWN)
    first = trained({"algorithm": f"{own}:with_critic"})[0]
    first.save(tmp_path / "state")
    second = make_learner({"algorithm": f"{moved}:with_critic"})
    moved.unlink()
    second.load(tmp_path / "state")
    assert algorithm_named(second.knobs.algorithm).needs_critic
    assert train(second, 1) == train(first, 1)
    second.set_knobs(replace(second.knobs, algorithm="grpo"))
    second.restore(second.snapshot())
    assert train(second, 1)[0].value_loss is None
