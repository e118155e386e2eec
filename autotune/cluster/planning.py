"""What a run will need, and what would make it fit, for hardware that need not be present.

It reads each model's config.json, and no weights or data.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from autotune.cluster import machine
from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.run.snapshot_budget import SnapshotBudget, budget_snapshots
from trainer.algorithms.registry import algorithm_named
from trainer.errors import InputError
from trainer.footprint import GB, Footprint, estimate

CUDA_BYTES = 1.5 * GB
"""What CUDA and its libraries take from a card."""
_FLOPS, _BANDWIDTH = 300e12, 1.5e12
"""Per second, about a third and a half of an H100's. They are assumed, not measured."""
_USUAL_CARD_GB = 80


@dataclass(frozen=True)
class Hardware:
    gpus: int
    memory_bytes: float
    """Of one GPU; with none, of the host."""

    @classmethod
    def given(cls, config: RunConfig, gpus: int | None, gpu_gb: float | None) -> "Hardware":
        """This machine, as far as the user does not describe another."""
        if gpus is None:
            gpus = config.workers if gpu_gb else machine.gpus()
        if not gpus or config.model.device == "cpu":
            return cls(0, machine.memory_bytes())
        return cls(
            gpus, gpu_gb * GB if gpu_gb else machine.gpu_memory_bytes() or _USUAL_CARD_GB * GB
        )

    def __str__(self) -> str:
        size = f"{self.memory_bytes / GB:.3g} GB"
        return (
            f"{self.gpus} × {size} of GPU memory"
            if self.gpus
            else f"this machine's {size}, on its CPU"
        )


@dataclass(frozen=True)
class Needs:
    config: RunConfig
    hardware: Hardware
    footprint: Footprint
    snapshots: SnapshotBudget

    @classmethod
    def of(cls, config: RunConfig, hardware: Hardware) -> "Needs":
        if config.command:
            raise InputError("only our own trainer can be planned, and this config has a `command`")
        card = hardware.memory_bytes - CUDA_BYTES if hardware.gpus else math.inf
        footprint = estimate(config, hardware.gpus > 0, card)
        # The host of GPUs that are only described is unknown, and taken to be large enough.
        spare = (
            math.inf
            if hardware.gpus
            else hardware.memory_bytes - config.workers * footprint.host_bytes
        )
        steps = None if config.epochs else config.steps
        return cls(
            config,
            hardware,
            footprint,
            budget_snapshots(footprint.state_bytes, config.watchdog, spare, steps=steps),
        )

    @property
    def gpu_bytes(self) -> float:
        return self.footprint.peak_bytes + CUDA_BYTES if self.hardware.gpus else 0

    @property
    def host_bytes(self) -> float:
        needed = self.config.workers * self.footprint.host_bytes + self.snapshots.host_bytes
        # On a CPU the state is on the host already, so saving it needs no copy.
        in_place = self.snapshots.in_memory and not self.hardware.gpus
        return needed - in_place * self.footprint.state_bytes

    @property
    def least_bytes(self) -> float:
        """Of the memory that `hardware` describes."""
        return self.footprint.least_bytes + CUDA_BYTES if self.hardware.gpus else self.host_bytes

    @property
    def disk_bytes(self) -> float:
        model_bytes = self.footprint.state_bytes / 3 * self.config.checkpoint.save_model
        return self.snapshots.disk_bytes + model_bytes

    @property
    def fits(self) -> bool:
        too_few = 0 < self.hardware.gpus < self.config.workers
        return not too_few and self.least_bytes <= self.hardware.memory_bytes

    @property
    def step_tokens(self) -> int:
        """With every prompt and response at its limit."""
        data, rollout = self.config.data, self.config.rollout
        return data.batch_size * rollout.n * (data.max_prompt_tokens + rollout.max_response_tokens)

    @property
    def step_gpu_hours(self) -> float:
        """The passes are bound by arithmetic, and sampling by reading the weights and the cache."""
        config = self.config
        # A forward pass costs 2 operations for each weight and token, and a backward pass 4.
        update = (
            2
            + (2 if config.model.lora_rank or config.model.adapter else 4)
            + 2 * config.model.gradient_checkpointing
        )
        own_critic = algorithm_named(config.algorithm).needs_critic and not config.critic.shared
        passes = 2 + (2 + config.actor.epochs * update) * (1 + own_critic)
        arithmetic_s = passes * self.footprint.parameters * self.step_tokens / _FLOPS
        read = estimate(config, on_gpu=True).sampling * config.rollout.max_response_tokens
        return (arithmetic_s + config.workers * read / _BANDWIDTH) / 3600

    def advice(self) -> list[str]:
        """For a run that does not fit: why, and the usual remedies as far as they are needed."""
        config, hardware = self.config, self.hardware
        if self.fits:
            return []
        problem = f"It needs at least {self.least_bytes / GB:.3g} GB, and has {hardware}."
        if 0 < hardware.gpus < config.workers:
            problem = f"`workers` is {config.workers}, and there are {hardware.gpus} GPU(s)."
        for values in _remedies(config, hardware.gpus):
            with suppress(InputError):  # It does not go with the rest of the config.
                if (changed := Needs.of(with_values(config, values), hardware)).fits:
                    words = " ".join(f"{key}={str(value).lower()}" for key, value in values.items())
                    lora = ", which trains LoRA adapters" * ("model.lora_rank" in values)
                    size = f"{changed.least_bytes / GB:.3g} GB"
                    return [problem, f"It fits with {words}{lora}, in {size}."]
        return [problem]


def _remedies(config: RunConfig, gpus: int) -> Iterator[dict[str, object]]:
    """Each adds to the one before. Only the last two change what is learned."""
    values: dict[str, object] = {"workers": gpus} if 0 < gpus != config.workers else {}
    yield values
    yield (values := values | {"model.gradient_checkpointing": True})
    if gpus > 1:
        yield (values := values | {"strategy": "fsdp2"})
    yield (values := values | {"model.lora_rank": 32})
    yield {k: v for k, v in values.items() if k != "strategy"} | {"model.quantization": "nf4"}


def heaviest(configs: Sequence[RunConfig], hardware: Hardware) -> Needs:
    each = (Needs.of(config, hardware) for config in configs)
    return max(each, key=lambda needs: (not needs.fits, needs.least_bytes, needs.step_tokens))


def shortage_here(configs: Sequence[RunConfig]) -> list[str]:
    """A warning before a start on this machine. It is no refusal: responses may well be short."""
    with suppress(InputError):
        needs = heaviest(configs, Hardware.given(configs[0], None, None))
        if not needs.fits:
            return [f"at the length limits, this will not fit. {' '.join(needs.advice())}"]
    return []
