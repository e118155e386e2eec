"""The sampler's slots, graphs and sizing, against the model's own forward pass."""

import pytest
import torch

from tests.cuda_sim.graph import Graph
from tests.models.test_sampling import PROMPTS, check_sample, check_stop_strings, make, uniforms
from tests.models.tiny import disturb, sample_from
from trainer import footprint
from trainer.models.config import GPU_SHARE_VARIABLE, ModelConfig
from trainer.models.policy import Policy
from trainer.rollout import slots
from trainer.rollout.draw import Drawing
from trainer.rollout.request import Request


def sample(policy, rows, steps, **options):
    prompts = (PROMPTS * rows)[:rows]
    return sample_from(policy, prompts, uniforms(rows, steps), temperature=0.8, **options)


def same_text(one, other):
    return one.sequences.responses_BT.cpu().equal(other.sequences.responses_BT.cpu())


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("neox", {}, 1e-4),
        ("gpt2-tied", {"lora_rank": 4}, 1e-4),
        ("qwen2-tied", {"dtype": "bfloat16"}, 0.15),
        ("qwen3", {"lora_rank": 4, "dtype": "bfloat16"}, 0.15),
    ],
)
def test_kept_graphs_follow_the_weights(tiny, card, name, settings, tolerance):
    policy = make(tiny(name), **settings)
    sample(policy, 8, 6)
    disturb(policy.named_parameters().values())
    sampled = sample(policy, 8, 6)
    assert (card.captures, card.replays) == (1, 11)
    policy.backbone.model.float()
    check_sample(policy, sampled, uniforms(8, 6), 0.8, tolerance)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 50}])
def test_refilled_and_moved_slots_write_what_a_cpu_writes(tiny, card, options, monkeypatch):
    monkeypatch.setattr(slots, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(footprint, "_SLOT_POSITIONS_STEP", 8)
    monkeypatch.setitem(slots.LOOK_EVERY, "cuda", 3)
    policy = make(tiny("llama"), max_tokens=8)
    policy.sampler.max_rows = 10
    sampled = sample(policy, 30, 20, **options)
    assert policy.sampler.rows == 10
    assert card.captures > 2, "the last responses take smaller steps"
    assert same_text(sampled, sample(make(tiny("llama"), device="cpu"), 30, 20, **options))
    longest_BT = sampled.sequences.mask_BT.cpu().view(3, 10, -1).any(1)
    assert card.captures + card.replays <= longest_BT.sum(), "three waves would take this many"


def test_with_room_there_is_one_wave_that_seldom_waits_or_launches(tiny, card):
    policy = Policy(ModelConfig(), tiny("qwen2", eos_token_id=None))
    sample(policy, 200, 64)
    card.reset()
    policy.sample(Request(PROMPTS * 25, uniforms(200, 64), Drawing(0.8)))
    assert (policy.sampler.rows, card.captures, card.replays) == (200, 0, 64)
    assert card.waits < 20, "one look in 16 tokens, and the copies of the prompts"
    assert card.launches < 200, "a step launched kernel by kernel would be about 100"


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("cap", ["card", "share"])
def test_the_batch_is_sized_to_the_free_memory(tiny, card, fast_path, cap, monkeypatch):
    policy = make(tiny("qwen2"), fast_path=fast_path)
    roomy = sample(policy, 64, 6)
    assert policy.sampler.rows == 64
    policy.sampler.release()
    card.reset()
    limit = card.allocated + (3_000_000 if fast_path else 600_000)
    if cap == "card":
        card.capacity = limit
    else:
        monkeypatch.setenv(GPU_SHARE_VARIABLE, str(limit / card.capacity))
    assert same_text(sample(policy, 64, 6), roomy)
    assert 8 < policy.sampler.rows < 64
    assert card.peak <= limit
    assert not policy.sampler.release(), "a cache that fills the card is not kept"


def test_a_capture_that_fails_costs_only_speed(tiny, card, monkeypatch):
    policy = make(tiny("neox"))
    monkeypatch.setattr(Graph, "record", lambda *_: card.wait("this kernel"))
    check_sample(policy, sample(policy, 8, 6), uniforms(8, 6), 0.8)
    assert "this kernel" in policy.sampler.graphs.failure
    assert card.replays == 0


def test_ruined_weights_leave_nothing_behind_in_the_cache(tiny):
    policy = make(tiny("neox"))
    before, weight = sample(policy, 8, 6), policy.backbone.model.get_input_embeddings().weight.data
    good = weight.clone()
    weight.fill_(torch.nan)
    assert sample(policy, 8, 6).logprobs_BT[:, 0].isnan().all()
    weight.copy_(good)
    assert sample(policy, 8, 6).logprobs_BT.equal(before.logprobs_BT)


def test_the_last_learned_position_can_be_used(tiny):
    policy = Policy(ModelConfig(), tiny("gpt2-tied", eos_token_id=None))
    assert sample_from(
        policy, [(1,) * 126], uniforms(1, 3), temperature=1.0
    ).sequences.mask_BT.all()


def test_stop_strings_free_their_slots(tiny):
    policy = Policy(ModelConfig(), tiny("llama"))
    policy.sampler.max_rows = 16
    check_stop_strings(policy)
