"""What the exports to other trainers share. Each is a pure function of a run config."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from autotune.config import keys
from autotune.config.run_config import RunConfig
from trainer.algorithms.registry import in_file
from trainer.section import Is

# Exported as off, these would take away what the user's own script switches on.
_ONLY_WHEN_ON = (
    "model.gradient_checkpointing",
    "model.compile",
    "parallel.offload",
    "reward.overlong_buffer_tokens",
)
_GPU_TOKENS = 16384


@dataclass(frozen=True)
class Export:
    settings: dict[str, object]
    """In the other trainer's keys and values."""
    missing: list[str]
    """`key=value` for each setting that the other trainer has no counterpart for."""
    warnings: list[str]
    """Where the other trainer will learn differently."""

    @classmethod
    def of(
        cls, config: RunConfig, trainer: str, settings: dict[str, object], carried: Iterable[str]
    ) -> "Export":
        """Whatever is in effect, is not among `carried`, and has been changed, is missing."""
        # These name a file of the user's, written against our trainer.
        own_code = {key for key in ("algorithm", "actor.loss") if in_file(attrgetter(key)(config))}
        defaults, carried = keys.flatten(RunConfig()), set(carried) - own_code
        missing = [
            f"{key}={value}"
            for key, value in keys.flatten(config).items()
            if value != defaults.get(key)
            and in_effect(config, key)
            and (keys.open_parent(key) or key) not in carried
            and not keys.marked(key, Is.NOT_EXPORTED, Is.FREE_ON_RESUME)
        ]
        return cls(settings, missing, list(_shared_warnings(config, trainer)))


def in_effect(config: RunConfig, key: str) -> bool:
    """Whether `key` changes anything, given the rest of the config."""
    section, _, name = key.partition(".")
    if key in _ONLY_WHEN_ON:
        return bool(attrgetter(key)(config))
    if name == "min_lr_ratio" and getattr(config, section).lr_schedule != "cosine":
        return False
    return not any(inert.when(config) for inert in keys.inert_when(key) if not inert.only_here)


def token_budget(config: RunConfig) -> tuple[int, int]:
    """Tokens in a micro-batch, which is never less than the longest sequence; and that length."""
    longest = config.data.max_prompt_tokens + config.rollout.max_response_tokens
    return max(config.model.max_tokens or _GPU_TOKENS, longest), longest


def _shared_warnings(config: RunConfig, trainer: str) -> Iterator[str]:
    """The differences that the missing settings would not make plain."""
    if config.watchdog.mode in ("auto", "table") and not config.command:
        yield (
            f"{trainer} has no step guard and no rollback, so a step that autotune would have "
            "undone stands. Run it under `command:`, or watch it with `autotune doctor --follow`."
        )
    if config.has_episodes:
        yield (
            f"The tools or the environment are not exported. Set them up in {trainer} yourself, "
            "or it will train on single responses."
        )
    if config.model.adapter and config.model.reference != "base" and trainer == "verl":
        yield "verl measures KL against the base model, and here it was against the adapter."
    if config.rollout.engine == "replay":
        yield f"{trainer} samples fresh responses; it cannot learn from stored ones."
