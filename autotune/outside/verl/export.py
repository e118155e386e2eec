"""A run config as Hydra overrides for verl's `main_ppo`."""

import re
from collections.abc import Iterator, Mapping
from operator import attrgetter

from autotune.config.run_config import RunConfig
from autotune.config.verl.key_table import ALIASES, NOTHING, OVERLONG, SUBTREES, A, G, R
from autotune.outside.export import Export, in_effect, token_budget
from trainer.algorithms.registry import algorithm_named
from trainer.data.sources import listed

_ADDED = ("reward.reward_kwargs.", *(prefixes[0] for prefixes in SUBTREES.values()))
"""Keys that verl's config lacks until an override adds them."""
_REWARD_SIDE = ("kl.coef", "kl.controller", "kl.target", "kl.horizon")
_PLAIN = re.compile(r"(?!null$|true$|false$|nan$|inf$)[a-z/][\w./+@:-]*", re.I | re.A)


def to_verl(config: RunConfig) -> Export:
    settings: dict[str, object] = {}
    for alias in ALIASES:
        inert = alias.key in _REWARD_SIDE and config.kl.placement == "loss"
        if alias.verl and in_effect(config, alias.key) and not inert:
            value = alias.verl_value(config)
            # A null would erase what the user's own script sets, except where null is the point.
            if value is not NOTHING and (value is not None or alias.key == "steps"):
                settings[alias.verl] = value
    settings |= dict(_switches(config))
    carried = {"epochs", "model.reference", *SUBTREES} | {one.key for one in ALIASES if one.verl}
    if len(config.reward.functions) > 1:
        carried.remove("reward.function")
    if config.reward.grader == "auto":
        carried.add("reward.grader")
    export = Export.of(config, "verl", settings, carried)
    export.warnings.extend([*_kl_warnings(config), *_input_warnings(config)])
    return export


def overrides(settings: Mapping[str, object]) -> list[str]:
    """One command-line argument for each setting."""
    return [
        f"{'++' if key.startswith(_ADDED) else ''}{key}={hydra_value(value)}"
        for key, value in settings.items()
    ]


def hydra_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_value, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{hydra_value(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    # Hydra reads a backslash as an escape only before a quote, or before `${`.
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    escaped = re.sub(
        r"(\\*)(')|(\\+)\Z", lambda m: 2 * (m[1] or m[3] or "") + "\\'" * bool(m[2]), escaped
    )
    return f"'{escaped}'"


def _switches(config: RunConfig) -> Iterator[tuple[str, object]]:
    """What verl needs before the settings above it take effect."""
    # With a token budget, verl needs no micro-batch sizes.
    yield f"{A}use_dynamic_bsz", True
    yield f"{A}ppo_max_token_len_per_gpu", token_budget(config)[0]
    if not config.eval.greedy:
        yield f"{R}rollout.val_kwargs.temperature", config.rollout.temperature
        yield f"{R}rollout.val_kwargs.top_p", config.rollout.top_p
        yield f"{R}rollout.val_kwargs.top_k", config.rollout.top_k or -1
    if config.advantage.filter_groups:
        yield f"{G}filter_groups.metric", "seq_reward"
    if config.model.lora_rank or config.model.adapter:
        yield f"{R}rollout.load_format", "safetensors"
    if config.rollout.engine in ("vllm", "auto"):
        yield f"{G}rollout_correction.rollout_is", "token"
        yield f"{R}rollout.calculate_log_probs", True
    if config.reward.overlong_buffer_tokens:
        yield "reward.reward_manager.name", "dapo"
        yield "reward.reward_kwargs.max_resp_len", config.rollout.max_response_tokens
        yield f"{OVERLONG}log", False
    if config.reward.model:
        yield "reward.reward_model.rollout.name", "vllm"
    for key, prefixes in SUBTREES.items():
        for name, value in attrgetter(key)(config).items():
            yield prefixes[0] + name, value


def _kl_warnings(config: RunConfig) -> Iterator[str]:
    kl = config.kl
    if kl.controller != "fixed" and kl.placement != "reward" and kl.loss_coef is None:
        yield (
            f"verl's KL loss coefficient never adapts: it stays at {kl.coef:g}, where here the "
            f"{kl.controller} controller moves it."
        )
    if kl.controller == "moving_average" and kl.placement != "loss":
        yield "verl has no moving-average controller; its adaptive one follows each step's KL."
    if algorithm_named(config.algorithm).needs_critic and config.critic.shared:
        yield "verl trains a separate critic, so `critic.lr` may need to change."


def _input_warnings(config: RunConfig) -> Iterator[str]:
    reward, data = config.reward, config.data
    sources = [reward.grader, reward.function, reward.model, reward.judge.url]
    is_a_file = len(reward.functions) == 1 and ".py" in reward.functions[0]
    if len(reward.functions) > 1:
        yield "verl takes one reward function: write one that adds yours up, with their weights."
    elif not (reward.model or is_a_file or reward.grader == "auto"):
        yield (
            "verl picks its own grader by the data's `data_source`; to keep this run's reward, "
            "write it as a function and set `reward.custom_reward_function.path`."
        )
    elif sum(map(bool, sources)) > 1:
        yield "verl uses one reward, the function if there is one, and not a weighted sum."
    for key, files in (("data.train_files", data.train), ("data.val_files", data.val)):
        names = listed(files)
        if not names or not all(name.endswith(".parquet") for name in names):
            yield f"Set `{key}` to Parquet in verl's schema; `autotune data prepare` writes it."
    if config.model.adapter and not config.model.lora_rank:
        yield f"Set `{R}model.lora_rank` to the adapter's rank, which verl does not read from it."
    if not config.model.path:
        yield f"This task builds its own model, so set `{R}model.path`."
