"""Every path computes what the model's own forward pass does, a row at a time."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tests.models.tiny import (
    FAST,
    PLAIN,
    assert_same_gradients,
    disturb,
    gradients,
    own_measures,
    random_sequences,
)
from trainer.errors import InputError
from trainer.models import head
from trainer.models.config import ModelConfig
from trainer.models.packed import agreement, blocked_head, families, matmul
from trainer.models.policy import Policy

TEMPERATURE = 0.7
MIXED = random_sequences([(5, [3, 1, 6]), (1, [2]), (9, [4, 4])])
LONG_PROMPTS = random_sequences([(40, [3, 20]), (34, [1, 1]), (3, [5])])


@pytest.fixture
def at_scale(monkeypatch):
    """Make tiny models take the code that large ones do: chunks, blocks and oneDNN."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(head, "_MIN_CHUNK_TOKENS", 1)
    monkeypatch.setattr(head, "_CHUNK_MULTIPLE", 8)
    monkeypatch.setattr(head, "_MIN_BLOCKED_VOCABULARY", 1)
    monkeypatch.setattr(blocked_head, "_BLOCK_LOGITS", 1)
    monkeypatch.setattr(blocked_head, "_FORWARD_CHUNK_TOKENS", 8)
    monkeypatch.setattr(matmul, "_MIN_MULTIPLICATIONS", 1)


def disturbed(path, **settings):
    policy = Policy(ModelConfig(**settings), path)
    disturb(policy.named_parameters().values())
    return policy


def check_loss(policy, sequences, with_entropy=True, temperature=TEMPERATURE, tolerance=1e-4):
    targets = sequences.responses_BT[sequences.mask_BT]
    advantages = torch.linspace(-1, 2, len(targets))

    def loss_fn(chunk, logprobs, entropy):
        loss = advantages[chunk] * logprobs + (0.1 * logprobs).exp()
        return (loss + 0.3 * entropy**2 if with_entropy else loss).sum()

    ours = policy.head.loss(policy.hidden(sequences), targets, temperature, loss_fn, with_entropy)
    logprobs, entropy = own_measures(policy.backbone.model, sequences, temperature)
    theirs = loss_fn(slice(None), logprobs, entropy)
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    measured = policy.logprobs(sequences, temperature)
    assert_close(measured[sequences.mask_BT], logprobs, rtol=tolerance, atol=tolerance)
    assert not measured[~sequences.mask_BT].any()
    weights = policy.named_parameters()
    pair = gradients(0.5 * ours, weights), gradients(0.5 * theirs, weights)
    assert_same_gradients(weights, *pair, tolerance)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", FAST)
def test_fast_path_has_the_models_values_and_gradients(tiny, name, lora_rank, request):
    policy = disturbed(tiny(name), lora_rank=lora_rank)
    assert policy.backbone.trunk and policy.reference.trunk
    check_loss(policy, MIXED)
    request.getfixturevalue("at_scale")
    check_loss(policy, MIXED, with_entropy=False)
    check_loss(policy, LONG_PROMPTS)


@pytest.mark.parametrize("name", PLAIN)
def test_unusual_models_take_the_plain_path_and_are_right(tiny, name, at_scale):
    policy = disturbed(tiny(name))
    assert policy.backbone.trunk is None
    check_loss(policy, MIXED)


def test_without_onednn_the_results_are_the_same(tiny, at_scale, monkeypatch):
    monkeypatch.setattr(matmul, "_has_onednn", lambda: False)
    monkeypatch.setattr(matmul, "_onednn", None)
    check_loss(disturbed(tiny("llama")), MIXED)


def test_targets_of_almost_no_probability_do_not_overflow(tiny, at_scale):
    policy = disturbed(tiny("neox"))
    assert policy.logprobs(MIXED, 0.02).min() < -150
    check_loss(policy, MIXED, temperature=0.02, tolerance=1e-3)


def test_adapters_on_the_embeddings_and_the_output_layer(tiny, at_scale):
    targets = "embed_tokens", "v_proj", "lm_head"
    check_loss(disturbed(tiny("qwen2"), lora_rank=2, target_modules=targets), MIXED)


def test_a_wrong_fast_path_is_caught_at_load(tiny, monkeypatch, caplog):
    monkeypatch.setitem(families._ACTIVATIONS, "silu", torch.relu)
    monkeypatch.setattr(agreement, "_findings", {})
    with caplog.at_level(logging.WARNING):
        policy = disturbed(tiny("llama"))
    assert policy.backbone.trunk is None
    assert "plain" in caplog.text
    check_loss(policy, MIXED)


@pytest.fixture(scope="module")
def llama(tiny):
    return disturbed(tiny("llama"))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    groups=st.lists(
        st.tuples(st.integers(1, 40), st.lists(st.integers(1, 20), min_size=1, max_size=5)),
        min_size=1,
        max_size=3,
    ),
    max_tokens=st.integers(1, 400),
)
def test_lengths_sharing_and_micro_batches_change_nothing(llama, groups, max_tokens):
    sequences = random_sequences(groups)
    llama.max_tokens = max_tokens
    with torch.no_grad():
        expected, _ = own_measures(llama.backbone.model, sequences, 1.0)
    assert_close(llama.logprobs(sequences, 1.0)[sequences.mask_BT], expected, rtol=0, atol=1e-4)


def test_responses_of_one_token(llama):
    check_loss(llama, random_sequences([(40, [1, 1]), (2, [1])]))


@pytest.mark.parametrize("fast_path", [True, False])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(tiny, fast_path, at_scale):
    def kept_bytes(policy):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            policy.hidden(LONG_PROMPTS)
        return sum(sizes)

    path = tiny("gpt2-tied")
    policy = disturbed(path, fast_path=fast_path, gradient_checkpointing=True)
    assert kept_bytes(policy) < kept_bytes(disturbed(path, fast_path=fast_path)) / 4
    check_loss(policy, MIXED)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", ["qwen3", "gpt2-tied", "capped-logits"])
def test_bfloat16_products_give_float32_results_close_to_the_exact_ones(tiny, name, lora_rank):
    def loss_and_gradient(policy):
        targets = MIXED.responses_BT[MIXED.mask_BT]
        loss = policy.head.loss(policy.hidden(MIXED), targets, 1.0, lambda _, lp, __: lp.sum())
        return torch.cat([grad.flatten() for grad in gradients(loss, policy.named_parameters())])

    exact = disturbed(tiny(name), lora_rank=lora_rank)
    half = disturbed(tiny(name), lora_rank=lora_rank, dtype="bfloat16")
    assert bool(half.backbone.trunk) == bool(half.reference.trunk) == (name in FAST)
    for reference in (False, True):
        pair = half.logprobs(MIXED, 1.0, reference), exact.logprobs(MIXED, 1.0, reference)
        assert_close(*pair, rtol=0, atol=0.1)
        assert not torch.equal(*pair)
    assert_same_gradients(["all"], [loss_and_gradient(half)], [loss_and_gradient(exact)], 0.1)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_training_leaves_the_reference_and_the_next_trial_untouched(tiny, lora_rank, sharded):
    config, path = ModelConfig(lora_rank=lora_rank), tiny("llama-tied")
    policy = Policy(config, path, sharded=sharded)
    start = policy.logprobs(MIXED, 1.0)
    disturb(policy.named_parameters().values())
    assert not torch.allclose(policy.logprobs(MIXED, 1.0), start, atol=1e-2)
    assert_close(policy.logprobs(MIXED, 1.0, reference=True), start)
    assert_close(Policy(config, path, sharded=sharded).logprobs(MIXED, 1.0), start)


def test_lora_holds_one_copy_of_the_base_and_seeds_its_adapters(tiny):
    one, same, other = (Policy(ModelConfig(lora_rank=4), tiny("qwen2"), seed=s) for s in (1, 1, 2))
    frozen = {w.data_ptr() for w in one.backbone.parameters() if not w.requires_grad}
    assert frozen == {weight.data_ptr() for weight in one.reference.parameters()}
    assert_close(one.named_parameters(), same.named_parameters())
    name = next(iter(one.named_parameters()))
    assert not one.named_parameters()[name].equal(other.named_parameters()[name])


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_saved_models_load_in_transformers(tiny, tmp_path, lora_rank):
    policy = disturbed(tiny("gpt2-tied"), lora_rank=lora_rank)
    state = {name: weight.detach().clone() for name, weight in policy.named_parameters().items()}
    expected = {"earlier": policy.logprobs(MIXED, 1.0)}
    disturb(policy.named_parameters().values())
    policy.save(tmp_path / "earlier", state)
    policy.save(tmp_path / "now")
    expected["now"] = policy.logprobs(MIXED, 1.0)
    for name, logprobs in expected.items():
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(own_measures(loaded, MIXED, 1.0)[0], logprobs[MIXED.mask_BT])


def test_unknown_target_modules_are_named_with_the_choices(tiny):
    with pytest.raises(InputError, match=r"target_modules.*q_prj.*q_proj"):
        Policy(ModelConfig(lora_rank=2, target_modules=("q_prj",)), tiny("llama"))
