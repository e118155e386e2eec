"""What only a real GPU can show. It needs no network, Ray or MLflow."""

import time
from dataclasses import replace

import pytest
import torch

from tests.learner.support import identical, make_learner, tensors, train
from tests.models.tiny import disturb, sample_from
from trainer.footprint import estimate
from trainer.models.batches import micro_batches
from trainer.models.config import ModelConfig
from trainer.models.policy import Policy

# Of bfloat16's rounding: in a log-probability, on average, and in a gradient, as a share of it.
LOGPROB_GAP, GRADIENT_GAP = 0.05, 0.1


def sample(policy, scale, prompts=None):
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(256, (prompts or scale.prompts, scale.prompt_tokens), generator=generator)
    rows = [tuple(text) for text in texts.tolist() for _ in range(scale.n)]
    uniforms = torch.rand(len(rows), scale.response_tokens, generator=generator)
    return sample_from(policy, rows, uniforms, temperature=1.0)


def backward(policy, sequences):
    for rows in micro_batches(sequences, policy.max_tokens):
        part = sequences.select(rows)
        targets = part.responses_BT[part.mask_BT]
        policy.head.loss(policy.hidden(part), targets, 1.0, lambda _, p, __: p.sum()).backward()


def mean_gap(one, other, sequences):
    return float((one - other)[sequences.mask_BT].abs().mean())


def seconds(work):
    """The second of two calls: the first loads kernels and captures graphs."""
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_fast_paths_agree_with_the_plain_ones(model, scale, figures, lora_rank):
    config = ModelConfig(lora_rank=lora_rank, max_tokens=scale.max_tokens)
    fast, plain = (
        Policy(config, model),
        Policy(config.model_copy(update={"fast_path": False}), model),
    )
    assert fast.backbone.trunk and fast.backbone.placement.dtype == torch.bfloat16
    for policy in (fast, plain) if lora_rank else ():
        disturb(policy.named_parameters().values())
    gaps = {}
    for name, writer, reader in (("plain sampler", plain, fast), ("fast sampler", fast, plain)):
        sampled = sample(writer, scale, prompts=1)
        sequences = sampled.sequences
        gaps[name] = mean_gap(sampled.logprobs_BT, reader.logprobs(sequences, 1.0), sequences)
    backward(fast, sequences)
    backward(plain, sequences)
    ours, theirs = ([p.grad for p in one.named_parameters().values()] for one in (fast, plain))
    norm = torch.nn.utils.get_total_norm
    torch._foreach_sub_(ours, theirs)
    gradient = float(norm(ours) / norm(theirs))
    figures[f"gaps at LoRA rank {lora_rank}"] = gaps | {"gradient": gradient}
    assert all(gap < LOGPROB_GAP for gap in gaps.values())
    assert gradient < GRADIENT_GAP


def test_replayed_graphs_write_what_launched_kernels_do(model, scale):
    policy = Policy(ModelConfig(), model)
    policy.sampler.max_rows = scale.n  # So that each slot is filled twice.
    sample(policy, scale, prompts=2)
    for weight in policy.named_parameters().values():
        weight.data.mul_(1.1)
    replayed = sample(policy, scale, prompts=2)
    assert policy.sampler.graphs.failure is None
    assert policy.sampler.release(), "the cache and graphs were kept"
    policy.sampler.graphs.failure = "switched off"
    launched = sample(policy, scale, prompts=2)
    assert replayed.sequences.responses_BT.equal(launched.sequences.responses_BT)
    torch.testing.assert_close(replayed.logprobs_BT, launched.logprobs_BT, rtol=0, atol=1e-3)


def test_a_step_is_undone_and_a_run_resumed(start, figures, tmp_path):
    learner, _ = start()
    train(learner, 1)
    weights, batch = tensors(learner, "policy/weight"), learner.collect()
    before = learner.snapshot(weights_only=True)
    learner.set_knobs(replace(learner.knobs, lr=1e-2))
    too_far = learner.update(batch, measure_kl=True).update_kl
    learner.restore(before)
    assert identical(tensors(learner, "policy/weight"), weights)
    retried = learner.update(batch, measure_kl=True).update_kl
    figures["update_kl"] = {"at 1e-2": too_far, "undone, and at 1e-5": retried}
    assert retried < too_far / 10

    learner.save(tmp_path / "checkpoint")
    saved, (expected,) = tensors(learner), train(learner, 1)
    learner.load(tmp_path / "checkpoint")
    assert identical(tensors(learner), saved)
    (resumed,) = train(learner, 1)
    assert resumed.reward == expected.reward
    # A GPU sums some gradients in no fixed order.
    assert resumed.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_peak_memory_is_near_the_estimate(start, scale, figures, lora_rank):
    others = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    learner, config = start({"model.lora_rank": lora_rank})
    train(learner, 2)
    peak = torch.cuda.max_memory_allocated() - others
    expected = estimate(config, True, torch.cuda.mem_get_info()[1]).peak_bytes
    figures[f"peak_gb at LoRA rank {lora_rank}"] = {
        "measured": peak / 1e9,
        "estimate": expected / 1e9,
    }
    assert 0.7 < peak / expected < 1.2


def test_a_failed_allocation_is_survived(start):
    learner, _ = start({"model.lora_rank": 8})
    batch = learner.collect()
    learner.models.policy.sampler.release()
    resting = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    learner.update(batch)
    limit = (resting + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    signals = learner.update(batch)
    assert signals.allocation_failures > 0 and signals.grad_norm > 0


def test_arithmetic_is_learned(scale, figures):
    learner = make_learner({"algorithm": "grpo", "eval.prompts": 256}, small=False)
    before = learner.evaluate("val").score
    train(learner, 12)
    after = learner.evaluate("val").score
    figures["arithmetic"] = {"before": before, "after": after}
    assert learner.models.policy.device.type == "cuda"
    assert after > before + 0.1


def test_speed_is_measured_against_transformers(model, scale, figures):
    policy = Policy(ModelConfig(max_tokens=scale.max_tokens), model)
    sequences = sample(policy, scale).sequences
    prompts, tokens = torch.tensor(sequences.prompts, device="cuda"), int(sequences.mask_BT.sum())
    length, whole = scale.response_tokens, torch.cat([prompts, sequences.responses_BT], 1)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "pad_token_id": 0}

    def generate():
        policy.reference.model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)

    def their_backward():
        for part in whole.split(scale.max_tokens // whole.shape[1]):
            with policy.backbone.placement.autocast():
                logits = policy.backbone.model(part[:, :-1], logits_to_keep=length).logits
            targets = part[:, -length:].flatten()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets).backward()

    pairs = {
        "sampling": (lambda: sample(policy, scale), generate),
        "update": (lambda: backward(policy, sequences), their_backward),
    }
    for name, pair in pairs.items():
        ours, theirs = (tokens / seconds(work) for work in pair)
        figures[name] = {"tokens_per_second": ours, "transformers": theirs, "ratio": ours / theirs}
    assert policy.sampler.rows == len(prompts), "the batch went in one wave"
