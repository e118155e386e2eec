"""The whole update against a plain implementation, and what must not change it."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from tests.learner.support import gradient, make_config, make_learner, relative_gap, tensors, train
from trainer.inputs.setup import prepare
from trainer.parallel.group import Group
from trainer.parallel.layout import WeightLayout
from trainer.sequences import Sequences, unpadded
from trainer.step.optimizer import Optimizer

UNCLIPPED = {"actor.max_grad_norm": 1e9, "critic.max_grad_norm": 1e9}
MODES = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def plain_logprobs(model, prompt, response, temperature):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    table = (logits / temperature).log_softmax(-1)
    return table[range(len(response)), response], -(table.exp() * table).sum(-1)


def test_grpo_gradient_equals_one_written_row_by_row():
    values = {
        "algorithm": "grpo",
        "kl.placement": "both",
        "kl.coef": 0.3,
        "kl.loss_coef": 0.2,
        "actor.entropy_coef": 0.05,
        "rollout.temperature": 1.3,
        "rollout.max_response_tokens": 3,
        "reward.clip": (0, 0.5),
        "reward.missing_eos_penalty": 0.25,
        "advantage.divide_by_std": False,
        "actor.betas": (0, 0.9),
        **UNCLIPPED,
    }
    learner = make_learner(values)
    train(learner, 2)
    reference = AutoModelForCausalLM.from_pretrained(prepare(make_config(values)).model_path).eval()
    model = copy.deepcopy(reference)
    weights = {name.partition("model.")[2]: t for name, t in tensors(learner, "policy/w").items()}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    rollouts = learner.collect()
    learner.update(rollouts)

    rows, returns = [], []
    sequences = rollouts.sequences
    for row, (prompt, response) in enumerate(
        zip(sequences.prompts, unpadded(sequences), strict=True)
    ):
        logprobs, entropy = plain_logprobs(model, prompt, response, 1.3)
        gap = logprobs - plain_logprobs(reference, prompt, response, 1.3)[0].detach()
        score = min(rollouts.rewards_B[row], 0.5) - 0.25 * (not rollouts.ended_B[row])
        returns.append(float(score - 0.3 * gap.sum().detach()))
        rows.append((logprobs, entropy, gap))
    returns = torch.tensor(returns).view(-1, 4)
    advantages = (returns - returns.mean(1, keepdim=True)).flatten()
    loss = sum(
        (-advantage * logprobs + 0.2 * ((-gap).exp() + gap - 1) - 0.05 * entropy).sum()
        for advantage, (logprobs, entropy, gap) in zip(advantages, rows, strict=True)
    )
    (loss / sequences.mask_BT.sum()).backward()
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in weights])
    assert relative_gap(gradient(learner), expected) < 1e-4


def padded(rollouts, extra):
    def widen(tensor, value=0):
        return pad(tensor, (0, extra), value=value)

    old = rollouts.sequences
    return replace(
        rollouts,
        sequences=Sequences(old.prompts, widen(old.responses_BT, 3), widen(old.mask_BT)),
        old_logprobs_BT=widen(rollouts.old_logprobs_BT, -7.0),
        reference_logprobs_BT=widen(rollouts.reference_logprobs_BT, -1.0),
        importance_BT=widen(rollouts.importance_BT),
    )


@settings(max_examples=10, phases=[Phase.generate])
@given(
    algorithm=st.sampled_from([{"algorithm": "grpo"}, {}, {"critic.shared": True}]),
    mode=st.sampled_from(MODES),
    max_tokens=st.integers(8, 120),
    extra=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_padding_and_micro_batch_size_change_nothing(algorithm, mode, max_tokens, extra, seed):
    values = {**algorithm, "actor.loss_aggregation": mode, "seed": seed, "kl.placement": "both"}
    whole = make_learner({**values, "actor.betas": (0, 0.9), "critic.betas": (0, 0.9)})
    pieces = make_learner(
        {
            **values,
            "actor.betas": (0, 0.9),
            "critic.betas": (0, 0.9),
            "model.max_tokens": max_tokens,
        }
    )
    train(whole, 1)  # A new critic's zero head would hide the gradient of its body.
    pieces.collect()
    pieces.restore(whole.snapshot())
    rollouts, again = whole.collect(), pieces.collect()
    assert unpadded(again.sequences) == unpadded(rollouts.sequences)

    expected = whole.update(rollouts)
    signals = pieces.update(padded(rollouts, extra))

    assert signals.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
    assert signals.value_loss == pytest.approx(expected.value_loss, abs=1e-5)
    for owner in ("policy",) if "algorithm" in algorithm else ("policy", "critic"):
        assert relative_gap(gradient(pieces, owner), gradient(whole, owner)) < 1e-4


def test_gradient_checkpointing_changes_nothing():
    plain, checkpointed = make_learner(), make_learner({"model.gradient_checkpointing": True})
    train(plain, 1), train(checkpointed, 1)
    assert relative_gap(gradient(checkpointed), gradient(plain)) < 1e-5


def test_the_optimizer_is_torchs_adamw_with_clipping():
    torch.manual_seed(0)
    config = make_config({"actor.weight_decay": 0.1, "actor.betas": (0.8, 0.9)}).actor
    ours = torch.nn.Linear(5, 3)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(dict(ours.named_parameters()), config, WeightLayout(Group()))
    expected = torch.optim.AdamW(theirs.parameters(), 0.1, (0.8, 0.9), weight_decay=0.1)
    for scale in (0.01, 100, 1):
        inputs = torch.randn(4, 5)
        for model in (ours, theirs):
            (scale * model(inputs).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        assert optimizer.step(0.1) == pytest.approx(float(norm), rel=1e-5)
        expected.step()
        expected.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_bfloat16_products_keep_the_gradient_close():
    exact, half = make_learner(), make_learner({"model.dtype": "bfloat16"})
    rollouts = exact.collect()
    exact.update(rollouts)
    assert half.update(rollouts, measure_kl=True).update_kl > 0
    assert relative_gap(gradient(half), gradient(exact)) < 0.2


GSPO_IN_BFLOAT16 = {"algorithm": "grpo", "model.dtype": "bfloat16", "actor.loss": "gspo"}
GSPO_IN_BFLOAT16 |= {"actor.clip_low": 3e-4, "actor.clip_high": 4e-4}


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_samplers_rounding_clips_no_response_of_a_policy_that_has_not_moved(epochs):
    learner = make_learner(GSPO_IN_BFLOAT16 | {"actor.epochs": epochs, "actor.lr": 1e-30})
    sample = learner.models.sampled

    def rounded(*request):
        sampled = sample(*request)
        return replace(sampled, logprobs_BT=sampled.logprobs_BT + 0.04)

    learner.models.sampled = rounded
    signals = learner.update(learner.collect())
    assert signals.grad_norm > 0 and signals.clip_fraction == 0


def test_in_bfloat16_a_policy_that_has_moved_is_still_clipped():
    learner = make_learner(GSPO_IN_BFLOAT16 | {"actor.epochs": 2})
    assert learner.update(learner.collect()).clip_fraction > 0
