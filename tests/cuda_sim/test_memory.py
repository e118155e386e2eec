"""`autotune plan`'s estimate against the simulated device's own count. `-s` prints the ratios."""

import gc
from contextlib import closing

import pytest

from autotune.config.loading import load_run_config
from tests.learner.support import train
from tests.models.sized import GRPO, LORA, PPO, shape, sized_run
from trainer.build import build_learner
from trainer.footprint import estimate
from trainer.models.config import CHUNK_LOGITS
from trainer.models.loading import forget_models

DEEP = "llama", shape(2048, 96, 256, 8, 6, 2)
WIDE = "qwen2", shape(2048, 384, 2048, 3, 6, 1)
WORDY = "qwen3", shape(16384, 64, 192, 3, 4, 2, head_dim=32)
UNGATED = "gpt_neox", shape(4096, 128, 512, 6, 4, 4, tie_word_embeddings=False)
PLAIN = "smollm3", shape(2048, 96, 384, 6, 6, 2)
FLOAT32 = {"model.dtype": "float32"}
CHECKPOINTED = {"model.gradient_checkpointing": True}
# The model; responses, and the tokens of a prompt and of a response; other settings.
RUNS = {
    "grpo": (DEEP, 16, 16, 24, GRPO),
    "grpo, long prompts": (DEEP, 16, 120, 8, GRPO),
    "grpo, lora": (DEEP, 16, 40, 16, GRPO | LORA),
    "grpo, lora, float32": (DEEP, 16, 40, 16, GRPO | LORA | FLOAT32),
    "grpo, checkpointed": (DEEP, 16, 40, 16, GRPO | LORA | CHECKPOINTED),
    "grpo, micro-batches": (DEEP, 32, 16, 16, GRPO | {"model.max_tokens": 256}),
    "grpo, wide": (WIDE, 8, 8, 8, GRPO),
    "grpo, wide, lora": (WIDE, 8, 8, 8, GRPO | LORA),
    "grpo, wordy": (WORDY, 16, 8, 24, GRPO),
    "grpo, wordy, entropy": (WORDY, 16, 8, 24, GRPO | {"actor.entropy_coef": 0.01}),
    "grpo, wordy, lora": (WORDY, 16, 8, 24, GRPO | LORA),
    "grpo, ungated, float32": (UNGATED, 16, 16, 16, GRPO | FLOAT32),
    "grpo, plain path": (PLAIN, 16, 40, 12, GRPO),
    "grpo, plain path, lora": (PLAIN, 16, 40, 12, GRPO | LORA),
    "ppo": (DEEP, 16, 40, 16, PPO),
    "ppo, wide": (WIDE, 8, 8, 8, PPO),
    "ppo, wide, lora": (WIDE, 8, 24, 8, PPO | LORA),
    "ppo, shared critic": (UNGATED, 16, 16, 16, PPO | {"critic.shared": True}),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_within_a_fifth_of_the_peak(name, card, tmp_path, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cuda", 1 << 21)  # As these models are small.
    config = load_run_config(None, sized_run(tmp_path, *RUNS[name]))
    forget_models()
    gc.collect()
    card.reset()
    others = card.allocated
    with closing(build_learner(config)) as learner:
        train(learner, 2, measure_kl=True)
    ratio = estimate(config, True, card.capacity).peak_bytes / (card.peak - others)
    print(f"{name}: {ratio:.2f} of {(card.peak - others) / 1e6:.1f} MB")
    assert 0.8 < ratio < 1.2
