"""Joins the verl keys that only together give one of ours."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autotune.config.alias_table import NOTHING


@dataclass(frozen=True)
class Parts:
    """The parts that one layer holds, by our key and the part's name."""

    values: Mapping[tuple[str, str], object]
    below: Mapping[str, object]
    """Our keys as the user's lower layers set them. They stand in for a part that is missing."""

    def of(self, key: str) -> dict[str, object]:
        return {part: value for (owner, part), value in self.values.items() if owner == key}


Joined = Iterator[tuple[str, object, tuple[str, str]]]
"""Our key, its value, and the part that it chiefly comes from."""


def join(parts: Parts) -> Joined:
    for joiner in (
        _length,
        _placement,
        _clip,
        _long_prompts,
        _function,
        _reward_model,
        _overlong,
        _workers,
        _offload,
        _optimizers,
    ):
        yield from joiner(parts)


def _length(parts: Parts) -> Joined:
    given = parts.of("steps")
    if "steps" in given:
        yield "steps", given["steps"], ("steps", "steps")
        yield "epochs", None, ("steps", "steps")
    elif "epochs" in given:
        yield "epochs", given["epochs"], ("steps", "epochs")


def _placement(parts: Parts) -> Joined:
    if not (given := parts.of("kl.placement")):
        return
    below = parts.below.get("kl.placement")
    # Before 0.4, verl put the penalty in the reward unless `use_kl_loss` was on.
    by_default = not given.get("loss") if below is None else below != "loss"
    in_reward = given.get("reward", by_default)
    in_loss = given.get("loss", below in ("loss", "both"))
    source = ("kl.placement", "loss" if "loss" in given and in_loss else next(iter(given)))
    yield "kl.placement", ("both" if in_reward else "loss") if in_loss else "reward", source
    if not in_reward and not in_loss:
        yield "kl.coef", 0.0, source


def _clip(parts: Parts) -> Joined:
    both = ("actor.clip_low", "both")
    for side in ("low", "high"):
        key = f"actor.clip_{side}"
        source = (key, side) if (key, side) in parts.values else both
        if source in parts.values:
            yield key, parts.values[source], source


def _long_prompts(parts: Parts) -> Joined:
    key = "data.long_prompts"
    given = parts.of(key)
    if given.get("filter"):
        yield key, "filter", (key, "filter")
    elif given:
        part = "truncation" if "truncation" in given else "filter"
        yield key, given.get("truncation", "error"), (key, part)


def _function(parts: Parts) -> Joined:
    key = "reward.function"
    given = parts.of(key)
    name = given.get("old_name", given.get("name"))
    if "path" in given:
        yield key, f"{given['path']}:{name or 'compute_score'}", (key, "path")
    elif name and (below := parts.below.get(key)):
        part = "old_name" if "old_name" in given else "name"
        yield key, f"{str(below).rsplit(':', 1)[0]}:{name}", (key, part)


def _reward_model(parts: Parts) -> Joined:
    key = "reward.model"
    given = parts.of(key)
    switch = "old_enable" if "old_enable" in given else "enable"
    if not given.get(switch, True):
        if parts.below.get(key):
            yield key, None, (key, switch)
    elif "path" in given:
        yield key, given["path"], (key, "path")


def _overlong(parts: Parts) -> Joined:
    key = "reward.overlong_buffer_tokens"
    given = parts.of(key)
    if not given.get("enable", True):
        yield key, 0, (key, "enable")
    elif "tokens" in given:
        yield key, given["tokens"], (key, "tokens")


def _workers(parts: Parts) -> Joined:
    given = {part: int(str(value)) for part, value in parts.of("workers").items()}
    if "gpus" in given:
        yield "workers", given["gpus"] * given.get("nodes", 1), ("workers", "gpus")
    elif given.get("nodes", 1) > 1:
        yield "workers", 8 * given["nodes"], ("workers", "nodes")  # verl's default for a node


def _offload(parts: Parts) -> Joined:
    key = "parallel.offload"
    if given := parts.of(key):
        source = (key, next((part for part in given if given[part]), next(iter(given))))
        yield key, any(given.values()), source
        if any(given.values()):
            yield "strategy", "fsdp2", source


def _optimizers(parts: Parts) -> Joined:
    for section in ("actor", "critic"):
        # A whole verl config holds both names of these, and the user will have changed one.
        for name, default in (("max_grad_norm", 1.0), ("lr_schedule", "constant")):
            key = f"{section}.{name}"
            given = parts.of(key)
            changed = [part for part, value in given.items() if value != default]
            for part in changed or given:
                yield key, given[part], (key, part)
        yield from _warmup(parts, f"{section}.lr_warmup_ratio")


def _warmup(parts: Parts, key: str) -> Joined:
    given = parts.of(key)
    steps = parts.of("steps").get("steps", parts.below.get("steps"))
    warmup = given.get("steps", NOTHING)
    if isinstance(warmup, int) and isinstance(steps, int):
        yield key, min(1.0, warmup / steps), (key, "steps")
    elif "ratio" in given:
        yield key, given["ratio"], (key, "ratio")
