"""The sampler draws from the model's own distribution, however the rows are batched."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from tests.models.tiny import (
    FAST,
    PLAIN,
    VOCABULARY,
    disturb,
    own_distributions,
    own_measures,
    rows_of,
    sample_from,
)
from trainer.errors import InputError
from trainer.models.config import ModelConfig
from trainer.models.packed import dense, matmul
from trainer.models.policy import Policy
from trainer.rollout.draw import Drawing, draw
from trainer.rollout.request import Request
from trainer.rollout.stops import StopStrings

PROMPTS = [(3, 4, 5)] * 3 + [(9,)] + [(8, 1, 20, 21, 22, 23, 24)] * 4
# Many, so that rows end at different times.
STOPS = range(10, 90)


def uniforms(rows, steps, seed=0):
    return torch.rand(rows, steps, generator=torch.Generator().manual_seed(seed))


def make(path, **settings):
    policy = Policy(ModelConfig(**settings), path, stop_tokens=STOPS)
    disturb(policy.named_parameters().values())
    return policy


@torch.no_grad()
def check_sample(policy, sampled, numbers, temperature, tolerance=1e-4):
    """Each token's stretch of the model's own cumulative distribution holds its number."""
    sequences, mask = sampled.sequences, sampled.sequences.mask_BT
    tokens, numbers = sequences.responses_BT[mask], numbers.to(policy.device)
    logprobs, entropy = own_measures(policy.backbone.model, sequences, temperature)
    running = own_distributions(policy.backbone.model, sequences, temperature).exp().cumsum(1)
    upper = running.gather(1, tokens[:, None])[:, 0]
    assert (numbers[mask] <= upper + tolerance).all()
    assert (numbers[mask] >= upper - logprobs.exp() - tolerance).all()
    assert_close(sampled.logprobs_BT[mask], logprobs, rtol=0, atol=tolerance)
    assert_close(sampled.entropy_BT[mask], entropy, rtol=0, atol=tolerance)
    for response, real, ended in zip(sequences.responses_BT, mask, sampled.ended_B, strict=True):
        stops = [token in policy.stop_tokens for token in response[real].tolist()]
        assert not any(stops[:-1])
        assert stops[-1] == ended
        assert ended or real.all()


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", FAST | PLAIN)
def test_tokens_are_the_quantiles_of_the_models_distribution(tiny, name, lora_rank, monkeypatch):
    monkeypatch.setattr(matmul, "_MIN_PACKED_WEIGHTS", 1500)
    policy, numbers = make(tiny(name), lora_rank=lora_rank), uniforms(len(PROMPTS), 12)
    sampled = sample_from(policy, PROMPTS, numbers, temperature=0.7)
    assert len(set(sampled.sequences.mask_BT.sum(1).tolist())) > 2
    check_sample(policy, sampled, numbers, 0.7)


@pytest.mark.parametrize("targets", ["all-linear", "one"])
@pytest.mark.parametrize("name", FAST)
def test_frozen_16_bit_weights_are_laid_out_once_and_adapters_followed(
    tiny, name, targets, tmp_path, monkeypatch
):
    if not matmul._has_fbgemm():
        pytest.skip("this processor has no float16 kernel")
    model = AutoModelForCausalLM.from_pretrained(tiny(name), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    if targets == "one":
        targets = "up_proj", "v_proj", "c_fc", "dense"
    monkeypatch.setattr(matmul, "_MIN_PACKED_WEIGHTS", 1)
    monkeypatch.setattr(dense, "fixed_linear", None)
    policy, numbers = make(str(tmp_path), lora_rank=4, target_modules=targets), uniforms(8, 12)
    check_sample(policy, sample_from(policy, PROMPTS, numbers, temperature=0.7), numbers, 0.7)
    monkeypatch.setattr(dense, "half_linear", None)
    disturb(policy.named_parameters().values())
    check_sample(policy, sample_from(policy, PROMPTS, numbers, temperature=0.7), numbers, 0.7)


@pytest.mark.parametrize("odd", [0.1, 2.0**17, torch.nan])
def test_a_weight_that_float16_would_change_is_not_halved(odd):
    weight = torch.ones(2048, 512)
    weight[-3, 4] = odd
    assert matmul.half_linear(weight, None) is None


def test_frequencies_match_the_model(tiny):
    policy, rows = make(tiny("qwen2-tied")), 6000
    sampled = sample_from(policy, [(3, 4)] * rows, uniforms(rows, 1), temperature=1.5)
    with torch.no_grad():
        chances = own_distributions(policy.backbone.model, sampled.sequences.select([0]), 1.5).exp()
    counts = sampled.sequences.responses_BT[:, 0].bincount(minlength=VOCABULARY)
    expected = chances[0].double() / chances.double().sum() * rows
    assert chisquare(counts, expected).pvalue > 0.01


@pytest.mark.parametrize("max_tokens", [1, 3, 8])
def test_a_rows_text_does_not_depend_on_its_batch(tiny, max_tokens, monkeypatch):
    policy, numbers = make(tiny("neox")), uniforms(40, 10)
    prompts = PROMPTS * 5
    together = sample_from(policy, prompts, numbers, temperature=1.0).sequences
    monkeypatch.setattr(policy.sampler, "_draw_rows", 7)
    order = list(reversed(range(40)))
    again = sample_from(policy, prompts[::-1], numbers[order], temperature=1.0).sequences
    assert again.responses_BT[order].equal(together.responses_BT)
    policy.max_tokens = max_tokens
    apart = sample_from(policy, prompts, numbers, temperature=1.0).sequences
    assert apart.responses_BT.equal(together.responses_BT)


def test_greedy_is_what_generate_writes(tiny):
    policy = make(tiny("llama"))
    sequences = sample_from(policy, PROMPTS, uniforms(8, 9), temperature=0.5, greedy=True).sequences
    for row in (0, 3, 4):
        options = {"max_new_tokens": 9, "eos_token_id": list(policy.stop_tokens), "pad_token_id": 0}
        own = policy.backbone.model.generate(torch.tensor([PROMPTS[row]]), **options)
        assert own[0, len(PROMPTS[row]) :].equal(
            sequences.responses_BT[row, sequences.mask_BT[row]]
        )


def test_sampling_follows_the_weights(tiny, monkeypatch):
    monkeypatch.setattr(matmul, "_MIN_PACKED_WEIGHTS", 1)
    policy, numbers = make(tiny("gpt2-tied"), lora_rank=2), uniforms(8, 5)
    sample_from(policy, PROMPTS, numbers, temperature=1.0)
    disturb(policy.named_parameters().values())
    check_sample(policy, sample_from(policy, PROMPTS, numbers, temperature=1.0), numbers, 1.0)


@pytest.mark.parametrize("fast_path", [True, False])
def test_ruined_weights_give_nan_and_no_crash(tiny, fast_path):
    policy = make(tiny("neox"), fast_path=fast_path)
    with torch.no_grad():
        for weight in policy.named_parameters().values():
            weight.fill_(torch.nan)
    sampled = sample_from(policy, PROMPTS, uniforms(8, 4), temperature=1.0)
    assert sampled.logprobs_BT[sampled.sequences.mask_BT].isnan().all()
    assert policy.logprobs(sampled.sequences, 1.0, reference=True).isfinite().all()


def test_no_prompts_give_no_responses(tiny):
    assert make(tiny("neox")).sample(Request([], uniforms(0, 4))) == []


def test_text_longer_than_the_table_of_positions_is_refused(tiny):
    policy = make(tiny("gpt2-tied"))
    sample_from(policy, [(1,) * 126], uniforms(1, 3), temperature=1.0)
    with pytest.raises(InputError, match=r"128 positions.*max_response_tokens"):
        sample_from(policy, [(1,) * 126], uniforms(1, 4), temperature=1.0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(size=st.integers(1, 1100), seed=st.integers(0, 99), spread=st.sampled_from([0.1, 3, 300]))
def test_draw_never_picks_a_word_without_probability(size, seed, spread):
    logits = spread * torch.randn(1, size, generator=torch.Generator().manual_seed(seed))
    numbers = torch.tensor([0.0, 1e-9, 0.5, 1 - 2.0**-24, 1.0])
    drawn = draw(logits.repeat(len(numbers), 1), numbers, Drawing())
    assert (logits[0].double().softmax(0)[drawn.tokens] > 1e-46).all()
    assert drawn.tokens.diff().min() >= 0


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(5, 1.0), (0, 0.6), (40, 0.8), (9999, 0.99), (1, 0.1)]
)
def test_cuts_give_transformers_distribution_and_report_the_whole_one(top_k, top_p):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    numbers = (torch.arange(4000) + 0.5) / 4000
    drawn = draw(logits.repeat(len(numbers), 1), numbers, Drawing(0.8, False, top_p, top_k))
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 700)(None, logits / 0.8))[0]
    assert kept[drawn.tokens].isfinite().all()
    assert_close(drawn.tokens.bincount(minlength=700) / 4000, kept.softmax(0), rtol=0, atol=3e-4)
    assert_close(drawn.logprobs, (logits[0] / 0.8).log_softmax(0)[drawn.tokens])


def letters(rows):
    return ["".join("abc"[token % 3] for token in row) for row in rows]


def check_stop_strings(policy):
    numbers, strings = uniforms(24, 40), StopStrings(("abc", "cca"), letters)
    whole = sample_from(policy, PROMPTS * 3, numbers, temperature=1.0)
    cut = sample_from(policy, PROMPTS * 3, numbers, temperature=1.0, strings=strings)
    texts = letters(response for _, response in rows_of(whole.sequences))
    found = [re.match(".*?(abc|cca)", text) for text in texts]
    expected = [match[0] if match else text for match, text in zip(found, texts, strict=True)]
    assert expected != texts
    assert letters(response for _, response in rows_of(cut.sequences)) == expected
    assert cut.ended_B.tolist() == [bool(a or b) for a, b in zip(found, whole.ended_B, strict=True)]
    assert_close(cut.logprobs_BT, whole.logprobs_BT * cut.sequences.mask_BT)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_response_ends_with_the_token_that_completes_a_stop_string(tiny, fast_path):
    check_stop_strings(Policy(ModelConfig(fast_path=fast_path), tiny("llama")))


def test_adapters_in_half_precision_are_sampled_unmerged(tiny):
    targets = ("q_proj", "v_proj", "down_proj")
    policy = make(tiny("qwen2-tied"), lora_rank=4, target_modules=targets, dtype="bfloat16")
    numbers = uniforms(8, 12)
    sampled = sample_from(policy, PROMPTS, numbers, temperature=0.8)
    policy.backbone.model.float()
    check_sample(policy, sampled, numbers, 0.8, tolerance=0.15)
