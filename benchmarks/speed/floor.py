"""The least time that a step could take: its matrix products at the machine's best rate."""

import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.jobs import Job
from trainer.models.loading import load_config, load_tokenizer
from trainer.models.packed.matmul import fixed_linear


def step_flops(job: Job, response_tokens: float) -> float:
    """Of the linear layers only, with each prompt counted once and no padding."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(job.model))
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    prompt_tokens = sum(map(len, load_tokenizer(job.model)(list(job.prompts)).input_ids))
    # A response's last token is never fed back.
    fed_tokens = prompt_tokens + response_tokens - len(job.prompts) * job.n
    body = 2 * sum(layer.weight.numel() for layer in layers) * fed_tokens
    head = 2 * model.get_output_embeddings().weight.numel() * response_tokens
    # Sampling, the reference, forward, and backward to the inputs and to any weights that learn.
    policy_passes = 4 if job.lora_rank else 5
    # The reward model, the old values, and the critic's forward and two backward products.
    other_passes = 5 if job.algorithm == "ppo" else 0
    return float(policy_passes * (body + head) + other_passes * body)


@torch.no_grad()
def matrix_flops_per_second(device: str) -> float:
    """The best of several tries at a large square product, by each library that we can call."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1536, torch.float32)
    x = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
    for product in [x.mm, fixed_linear(x, None, size)] * 4:
        started = time.perf_counter()
        product(x)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
