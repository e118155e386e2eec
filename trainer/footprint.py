"""The memory that a run needs, from its settings and its models' config.json alone. No torch.

All figures are bytes, for one worker. They are for prompts and responses of the greatest length
allowed, and leave out what CUDA itself and the allocator's gaps take.
"""

import math
import platform
from dataclasses import dataclass, replace
from importlib.util import find_spec

from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.data.hub import read_model_config
from trainer.errors import InputError
from trainer.models.adapter import with_adapter
from trainer.models.config import CHUNK_LOGITS, MICRO_BATCH_TOKENS, NF4_BLOCK
from trainer.models.shape import ModelShape
from trainer.rewards.function import names_function

GB = 2**30
"""As memory is sold: an "80 GB" card has about 80 of these."""
PROCESS_BYTES = 2 * GB
"""What a process is taken to need before any model, with CUDA's libraries or another trainer."""
_CPU_PROCESS_BYTES = 6 * GB // 10
_FLOAT32 = 4
_QUANTIZED_WIDTH = {"nf4": 0.5 + _FLOAT32 / NF4_BLOCK, "int8": 1}
# The logits' log-softmax, its gradient and theirs. An entropy bonus adds two more.
_LOGIT_COPIES, _ENTROPY_COPIES = 3, 2
# A CPU samples in waves of this many micro-batches' tokens, whatever memory there is.
CPU_WAVE_MICRO_BATCHES = 16
_SLOT_POSITIONS_STEP = 256


@dataclass(frozen=True)
class Footprint:
    parameters: int = 0
    trained_parameters: int = 0
    """Of the policy and the critic, over all workers."""
    weights: int = 0
    """Of every model. This and the rest, up to `host_bytes`, are on the device."""
    optimizer: int = 0
    gradients: int = 0
    activations: int = 0
    sampling: int = 0
    """The sampler's copy of the weights, and as much cache as it wants and the card allows."""
    peak_bytes: int = 0
    least_bytes: int = 0
    """The peak when one response is sampled at a time. The run fits a card that has this much."""
    host_bytes: int = PROCESS_BYTES
    """Without snapshots. On a CPU it includes the rest."""

    @property
    def state_bytes(self) -> int:
        """One snapshot: the trained weights and their two moments."""
        return 3 * _FLOAT32 * self.trained_parameters


def estimate(config: TrainerConfig, on_gpu: bool, card_bytes: float = math.inf) -> Footprint:
    if config.model.source is None:  # A built-in task's own model, which is tiny.
        return Footprint()
    policy = _read_shape(config.model.source, "model.path")
    config = config.model_copy(update={"model": with_adapter(config.model)})
    width, rank = _width(config, policy, on_gpu), config.model.lora_rank
    shards = config.workers if config.strategy == "fsdp2" else 1
    learning = [policy]
    if algorithm_named(config.algorithm).needs_critic and not config.critic.shared:
        path = config.critic.path
        # A critic has no output layer, and so as many weights as a model that ties it.
        learning.append(replace(_read_shape(path, "critic.path") if path else policy, tied=True))
    trained = sum(one.adapter_parameters(rank) if rank else one.parameters for one in learning)

    frozen = _frozen_bytes(config, policy, width)
    if rank and shards > 1:
        frozen += _FLOAT32 * sum(one.parameters for one in learning)
    elif rank and config.critic.path:  # Other adapters sit on the reference's own weights.
        frozen += sum(_frozen_bytes(config, one, width) for one in learning[1:])
    if _keeps_half_copy(config, policy, on_gpu):
        frozen += _FLOAT32 // 2 * policy.multiplied_parameters
    trainable, frozen = _FLOAT32 * trained // shards, frozen // shards
    on_host = 0
    if config.parallel.offload and shards > 1:
        on_host, trainable, frozen = 4 * trainable + frozen, 0, 0
    scorers = _scorers(config)
    weights = trainable + frozen + sum(_width(config, s, on_gpu) * s.parameters for s in scorers)
    resident = weights + 2 * trainable

    activations = max(activation_bytes(config, one, on_gpu) for one in learning)
    update = trainable + activations
    least, wanted = _sampling_bytes(config, policy, on_gpu)
    engine = "native" if config.model.quantization else config.rollout.engine
    if uses_vllm := on_gpu and (engine == "vllm" or (engine == "auto" and bool(find_spec("vllm")))):
        share = config.rollout.gpu_memory_utilization * card_bytes
        wanted = int(share) if math.isfinite(share) else wanted
    sampling = int(max(least, min(wanted, card_bytes - resident)))
    # The native sampler keeps its cache through the update, if there is room for both.
    kept = on_gpu and shards == 1 and not uses_vllm and resident + update + wanted <= card_bytes
    peak = resident + (update + sampling if kept else max(update, sampling))

    # Models are read on the host, and a sleeping vLLM keeps its weights there.
    on_host += (width if rank and shards == 1 else _FLOAT32) * policy.parameters
    on_host += uses_vllm * (PROCESS_BYTES + width * policy.parameters)
    return Footprint(
        policy.parameters,
        trained,
        weights,
        optimizer=2 * trainable,
        gradients=trainable,
        activations=activations,
        sampling=sampling,
        peak_bytes=peak,
        least_bytes=resident + max(update, least),
        host_bytes=PROCESS_BYTES + on_host if on_gpu else _CPU_PROCESS_BYTES + max(peak, on_host),
    )


def activation_bytes(config: TrainerConfig, shape: ModelShape, on_gpu: bool) -> int:
    """What one micro-batch's forward and backward passes hold, beyond the gradients."""
    device, width = "cuda" if on_gpu else "cpu", _width(config, shape, on_gpu)
    rows, row_tokens = _batch(config)
    tokens = config.model.max_tokens or MICRO_BATCH_TOKENS[device]
    tokens = min(max(tokens, row_tokens), rows * row_tokens)
    sharded, repeated = config.strategy == "fsdp2" and config.workers > 1, 0
    if shape.packed and config.model.fast_path and not sharded:
        together = tokens // row_tokens
        prompts = -(-together // config.rollout.n)
        repeated = (together - prompts) * config.data.max_prompt_tokens
    layers = shape.layers * shape.layer_bytes(tokens, width, repeated)
    responses = tokens * config.rollout.max_response_tokens // row_tokens
    copies = _LOGIT_COPIES + _ENTROPY_COPIES * (config.actor.entropy_coef > 0)
    logits = copies * _FLOAT32 * min(CHUNK_LOGITS[device], responses * shape.vocabulary)
    casts = head = 0
    if not config.model.lora_rank:
        # The output layer's gradient is summed over chunks before it joins the rest.
        chunked = not on_gpu or responses * shape.vocabulary > CHUNK_LOGITS[device]
        head = 2 * _FLOAT32 * shape.embedding_parameters * chunked
        casts = width * shape.multiplied_parameters if width < _FLOAT32 else 0
    if config.model.gradient_checkpointing or sharded:
        casts //= shape.layers
    if config.model.gradient_checkpointing:
        layers = (
            layers // shape.layers + shape.layers * (tokens - repeated) * shape.hidden * _FLOAT32
        )
    return layers + logits + head + casts


def rounded_positions(positions: int) -> int:
    """The length of a GPU's slot that holds this many tokens."""
    return positions + -positions % _SLOT_POSITIONS_STEP


def _sampling_bytes(config: TrainerConfig, shape: ModelShape, on_gpu: bool) -> tuple[int, int]:
    """For one response at a time, and for all of a worker's at once."""
    width, (rows, row_tokens) = _width(config, shape, on_gpu), _batch(config)
    if on_gpu and shape.packed and config.model.fast_path:
        row_tokens = rounded_positions(row_tokens)
    tokens = rows * row_tokens
    if not on_gpu:
        micro_batch = config.model.max_tokens or MICRO_BATCH_TOKENS["cpu"]
        tokens = min(tokens, CPU_WAVE_MICRO_BATCHES * micro_batch)
    sharded = config.strategy == "fsdp2" and config.workers > 1
    # A GPU samples from the weights themselves where they have the type of its products.
    shares_weights = (config.model.lora_rank or width == _FLOAT32) and on_gpu and not sharded
    has_weights = (
        shares_weights or config.model.quantization or _keeps_half_copy(config, shape, on_gpu)
    )
    copy = (
        0 if has_weights else width * (shape.parameters if sharded else shape.multiplied_parameters)
    )
    return copy + shape.cache_bytes(row_tokens, width), copy + shape.cache_bytes(tokens, width)


def _frozen_bytes(config: TrainerConfig, shape: ModelShape, width: int) -> int:
    saved = width - _QUANTIZED_WIDTH.get(config.model.quantization or "", width)
    return int(width * shape.parameters - saved * shape.linear_parameters)


def _keeps_half_copy(config: TrainerConfig, shape: ModelShape, on_gpu: bool) -> bool:
    """An x86 CPU decodes frozen weights from one, if they were published in 16 bits."""
    fast = shape.packed and config.model.fast_path and config.strategy != "fsdp2"
    on_x86 = not on_gpu and platform.machine() == "x86_64"
    widened = shape.published_in_16_bits and _width(config, shape, on_gpu) == _FLOAT32
    return bool(
        config.model.lora_rank and fast and on_x86 and widened and not config.model.quantization
    )


def _batch(config: TrainerConfig) -> tuple[int, int]:
    """A worker's responses, and the tokens of each with its prompt."""
    rows = -(-config.data.batch_size * config.rollout.n // config.workers)
    return rows, config.episode_tokens


def _width(config: TrainerConfig, shape: ModelShape, on_gpu: bool) -> int:
    """The bytes of a number in the matrix products."""
    dtype = config.model.dtype
    half = dtype == "bfloat16" or (dtype == "auto" and on_gpu and shape.suits_bfloat16)
    return 2 if half else _FLOAT32


def _scorers(config: TrainerConfig) -> list[ModelShape]:
    named = {"reward.model": config.reward.model, "reward.monitor": config.reward.monitor}
    return [_read_shape(v, key) for key, v in named.items() if v and not names_function(v)]


def _read_shape(name: str, key: str) -> ModelShape:
    if shape := ModelShape.of(read_model_config(name, key)):
        return shape
    raise InputError(f"{key}: the config.json of `{name}` does not give its width and depth")
