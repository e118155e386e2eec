"""The one table of verl's names for our keys. It drives both reading and exporting them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

from autotune.config import keys
from autotune.config.run_config import RunConfig
from autotune.config.verl import combined_keys as join
from trainer.data.sources import listed

R, A, G = "actor_rollout_ref.", "actor_rollout_ref.actor.", "algorithm."
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg."
FUNCTION_KWARGS = "reward.custom_reward_function.reward_kwargs."
SUBTREES = {
    "reward.function_kwargs": (FUNCTION_KWARGS, FUNCTION_KWARGS.removeprefix("reward.")),
    "data.chat_template_kwargs": ("data.apply_chat_template_kwargs.",),
}
"""Our mappings, with the prefixes of their entries in verl. Exports use the first."""
NOTHING: Final = object()
"""A value that has no meaning on the other side."""
Combine = Callable[..., join.Values]


@dataclass(frozen=True)
class Alias:
    key: str
    """Our key."""
    verl: str | None
    """verl's key, which exports use."""
    also: tuple[str, ...] = ()
    """Spellings that are only read: short ones, older releases' and tutorials'."""
    read: Callable[[object], object] = lambda value: value
    """Their value as ours. It raises `ValueError` for one that cannot be honoured."""
    write: Callable[[RunConfig], object] | None = None
    """verl's value, where it is not simply ours."""
    combined: tuple[Combine, str] | None = None
    """Where several of verl's keys give ours: the function that joins them, and this argument."""
    default: object = NOTHING
    """verl's default, where ours may differ. A launch script that is silent means this."""
    stock: object = NOTHING
    """What verl's configs hold under each of the key's names. It yields to a changed one."""

    def verl_value(self, config: RunConfig) -> object:
        return self.write(config) if self.write else keys.flatten(config)[self.key]


def _choice(names: Mapping[str, object]) -> Callable[[object], object]:
    def read(value: object) -> object:
        if str(value).lower() not in names:
            raise ValueError(f"it can be {', '.join(names)}")
        return names[str(value).lower()]

    return read


def _flag(value: object) -> bool:
    return bool(_choice({"true": True, "false": False, "1": True, "0": False})(value))


def _positive(value: object) -> object:
    """verl writes "never" and "no limit" as -1 or 0."""
    return NOTHING if isinstance(value, int) and value <= 0 else value


def _count(value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise ValueError("it must be a whole number, at least 1")
    return int(str(value))


def _trackers(value: object) -> object:
    names = value if isinstance(value, list | tuple) else [value]
    return [name for name in names if name in ("mlflow", "wandb")]


_VERL_ESTIMATORS = {"k1": "kl", "abs": "abs", "k2": "mse", "k3": "low_var_kl"}
_estimator = _choice(
    {
        name + plus: ours + plus
        for plus in ("", "+")
        for ours, theirs in _VERL_ESTIMATORS.items()
        for name in (theirs, ours)
    }
)
_controller = _choice({"fixed": "fixed", "adaptive": "adaptive", "moving_average": "adaptive"})
ESTIMATORS = {
    "ppo": "gae",
    "grpo": "grpo",
    "rloo": "rloo",
    "reinforce++": "reinforce_plus_plus",
    "reinforce++-baseline": "reinforce_plus_plus_baseline",
}
_algorithm = _choice(
    {theirs: ours for ours, theirs in ESTIMATORS.items()}
    | {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo", "critic": "ppo", "ppo": "ppo"}
)
LOSSES = {"clip": "vanilla", "gspo": "gspo", "cispo": "cispo"}
_loss = _choice({theirs: ours for ours, theirs in LOSSES.items()})
_engine = _choice(
    {"vllm": "vllm", "hf": "native", "naive": "native", "sglang": NOTHING, "trtllm": NOTHING}
)
_strategy = _choice(
    {"fsdp": "fsdp2", "fsdp2": "fsdp2", "ddp": "ddp"}
    | dict.fromkeys(("megatron", "veomni", "torchtitan", "fsdp_turbo"), NOTHING)
)
_truncation = _choice({"error": "error"} | dict.fromkeys(("left", "right", "middle"), "truncate"))


def _verl_estimator(name: str) -> str:
    # The short names with `+` need verl 0.8, and the long ones work in every release.
    return name if name.endswith("+") else _VERL_ESTIMATORS[name]


def _function_part(config: RunConfig, index: int) -> object:
    function = config.reward.functions[0] if len(config.reward.functions) == 1 else ""
    path, _, name = function.rpartition(":") if ":" in function else (function, "", "compute_score")
    return (path, name)[index] if path.endswith(".py") else NOTHING


def _validation_files(config: RunConfig) -> object:
    named = isinstance(config.data.val, dict)
    return list(listed(config.data.val)) if named else keys.flatten(config)["data.val"]


def _optimizer(ours: str, theirs: str) -> tuple[Alias, ...]:
    warmup = partial(join.warmup, ours)
    return (
        *(Alias(f"{ours}.{name}", f"{theirs}optim.{name}")
          for name in ("lr", "betas", "weight_decay", "min_lr_ratio")),
        Alias(f"{ours}.max_grad_norm", f"{theirs}optim.clip_grad",
              (f"{theirs}grad_clip", *[f"{G}max_grad_norm"] * (ours == "actor")), stock=1.0),
        Alias(f"{ours}.lr_schedule", f"{theirs}optim.lr_scheduler_type",
              (f"{theirs}optim.warmup_style", f"{theirs}optim.lr_decay_style"), stock="constant"),
        Alias(f"{ours}.lr_warmup_ratio", f"{theirs}optim.lr_warmup_steps_ratio",
              combined=(warmup, "ratio")),
        Alias(f"{ours}.lr_warmup_steps", f"{theirs}optim.lr_warmup_steps", (), _positive,
              lambda c: getattr(c, ours).lr_warmup_steps or NOTHING, (warmup, "steps")),
    )  # fmt: skip


def _bare(name: str) -> tuple[str, ...]:
    """Where tutorials put a key of the actor's."""
    return name, G + name


def _overlong(name: str) -> tuple[str, ...]:
    older = ("reward_model.reward_kwargs.overlong_buffer_cfg", "reward_model.overlong_buffer")
    return tuple(f"{section}.{name}" for section in older)


# fmt: off
ALIASES: Final = (
    Alias("algorithm", f"{G}adv_estimator", (f"{G}name", "adv_estimator"), _algorithm,
          lambda c: ESTIMATORS.get(c.algorithm, NOTHING), default="gae"),
    Alias("seed", "data.seed"),
    Alias("steps", "trainer.total_training_steps", (), _positive,
          lambda c: None if c.epochs else c.steps, combined=(join.length, "steps")),
    # verl ends at whichever limit comes first, and an epoch has at least one step.
    Alias("steps", "trainer.total_epochs", write=lambda c: c.epochs or c.steps,
          combined=(join.length, "epochs"),
          default=30),

    Alias("model.path", f"{R}model.path"),
    Alias("model.lora_rank", f"{R}model.lora_rank", combined=(join.lora, "rank")),
    Alias("model.lora_alpha", f"{R}model.lora_alpha", combined=(join.lora, "alpha"), default=16,
          write=lambda c: round(c.model.lora_alpha or 2 * c.model.lora_rank) or NOTHING),
    Alias("model.lora_rank", None, (f"{R}model.lora.rank",), combined=(join.lora, "megatron_rank")),
    Alias("model.lora_alpha", None, (f"{R}model.lora.alpha",),
          combined=(join.lora, "megatron_alpha")),
    Alias("model.adapter", f"{R}model.lora_adapter_path", (f"{R}model.lora.adapter_path",),
          combined=(join.adapter, "path")),
    Alias("model.target_modules", f"{R}model.target_modules"),
    Alias("model.gradient_checkpointing", f"{R}model.enable_gradient_checkpointing", default=True),
    Alias("model.compile", f"{A}use_torch_compile"),
    Alias("model.max_tokens", f"{A}ppo_max_token_len_per_gpu"),

    Alias("data.train", "data.train_files"),
    Alias("data.val", "data.val_files", write=_validation_files),
    Alias("data.shuffle", "data.shuffle"),
    Alias("data.prompt_column", "data.prompt_key"),
    Alias("data.batch_size", "data.train_batch_size", default=1024),
    Alias("data.max_prompt_tokens", "data.max_prompt_length", (f"{R}rollout.max_prompt_length",)),
    Alias("data.long_prompts", "data.filter_overlong_prompts", (), _flag,
          lambda c: c.data.long_prompts == "filter", combined=(join.long_prompts, "drop"),
          default=False),
    Alias("data.long_prompts", "data.truncation", (), _truncation,
          lambda c: "left" if c.data.long_prompts == "truncate" else "error",
          combined=(join.long_prompts, "truncation")),

    Alias("rollout.engine", f"{R}rollout.name", (), _engine, lambda c: "vllm"),
    Alias("rollout.n", f"{R}rollout.n", default=1),
    Alias("rollout.max_response_tokens", "data.max_response_length",
          (f"{R}rollout.max_response_length",), default=512),
    Alias("rollout.temperature", f"{R}rollout.temperature"),
    Alias("rollout.top_p", f"{R}rollout.top_p"),
    Alias("rollout.top_k", f"{R}rollout.top_k", (), lambda value: 0 if value == -1 else value,
          lambda c: c.rollout.top_k or -1),
    Alias("rollout.gpu_memory_utilization", f"{R}rollout.gpu_memory_utilization"),
    Alias("rollout.importance_cap", f"{G}rollout_correction.rollout_is_threshold", (),
          lambda value: NOTHING if "_" in str(value) else value),

    Alias("reward.function", "reward.custom_reward_function.path", ("custom_reward_function.path",),
          write=lambda c: _function_part(c, 0), combined=(join.reward_function, "path")),
    Alias("reward.function", "reward.custom_reward_function.name", ("custom_reward_function.name",),
          write=lambda c: _function_part(c, 1), combined=(join.reward_function, "name"),
          stock="compute_score"),
    Alias("reward.model", "reward.reward_model.enable", ("reward_model.enable",), _flag,
          lambda c: c.reward.model is not None, (join.reward_model, "enable"), stock=False),
    Alias("reward.model", "reward.reward_model.model_path",
          ("reward_model.model.path", "reward_model.path"), combined=(join.reward_model, "path")),
    Alias("reward.clip", None, ("reward_manager.clip_range", "reward.reward_manager.clip_range"),
          lambda value: [-abs(value), abs(value)] if isinstance(value, int | float) else value),
    Alias("reward.overlong_buffer_tokens", f"{OVERLONG}enable", _overlong("enable"), _flag,
          lambda c: c.reward.overlong_buffer_tokens > 0, combined=(join.overlong_buffer, "enable")),
    Alias("reward.overlong_buffer_tokens", f"{OVERLONG}len", _overlong("len"),
          combined=(join.overlong_buffer, "tokens")),
    Alias("reward.overlong_penalty", f"{OVERLONG}penalty_factor", _overlong("penalty_factor")),

    *_optimizer("actor", A),
    Alias("actor.mini_batch_size", f"{A}ppo_mini_batch_size", default=256,
          write=lambda c: c.actor.mini_batch_size or c.data.batch_size),
    Alias("actor.epochs", f"{A}ppo_epochs"),
    Alias("actor.clip_low", f"{A}clip_ratio_low", combined=(join.clips, "low")),
    Alias("actor.clip_high", f"{A}clip_ratio_high", combined=(join.clips, "high")),
    Alias("actor.clip_low", None, (f"{A}clip_ratio", f"{G}clip_ratio", f"{G}cliprange"),
          combined=(join.clips, "both")),
    Alias("actor.loss", f"{A}policy_loss.loss_mode", (), _loss,
          lambda c: LOSSES.get(c.actor.loss, NOTHING)),
    Alias("actor.dual_clip", f"{A}clip_ratio_c"),
    Alias("actor.entropy_coef", f"{A}entropy_coeff", _bare("entropy_coeff")),
    Alias("actor.loss_aggregation", f"{A}loss_agg_mode"),

    *_optimizer("critic", "critic."),
    Alias("critic.path", "critic.model.path",
          write=lambda c: c.critic.path or c.model.path or NOTHING),
    Alias("critic.clip", "critic.cliprange_value",
          ("value_clip_range", "critic.value_clip_range", f"{G}value_clip_range")),
    Alias("critic.warmup_steps", "trainer.critic_warmup"),

    Alias("kl.placement", f"{G}use_kl_in_reward", ("use_kl_in_reward",), _flag,
          lambda c: c.kl.placement != "loss" and c.kl.coef > 0,
          combined=(join.kl_placement, "reward"), default=False),
    Alias("kl.placement", f"{A}use_kl_loss", _bare("use_kl_loss"), _flag,
          lambda c: c.kl.placement != "reward" and c.kl.coef_in_loss > 0,
          combined=(join.kl_placement, "loss"), default=False),
    Alias("kl.coef", f"{G}kl_ctrl.kl_coef", ("kl_coef", f"{G}kl_coef", f"{G}init_kl_coef"),
          default=0.001),
    Alias("kl.loss_coef", f"{A}kl_loss_coef", _bare("kl_loss_coef"),
          write=lambda c: c.kl.coef_in_loss, default=0.001),
    Alias("kl.controller", f"{G}kl_ctrl.type", (f"{G}kl_ctrl",), _controller,
          lambda c: "fixed" if c.kl.controller == "fixed" else "adaptive"),
    Alias("kl.target", f"{G}kl_ctrl.target_kl", ("target_kl", f"{G}target_kl")),
    Alias("kl.horizon", f"{G}kl_ctrl.horizon", (f"{G}horizon",),
          write=lambda c: max(1, round(c.kl.horizon))),
    Alias("kl.estimator", f"{G}kl_penalty", ("kl_penalty",), _estimator,
          lambda c: _verl_estimator(c.kl.estimator)),
    Alias("kl.loss_estimator", f"{A}kl_loss_type", _bare("kl_loss_type"), _estimator,
          lambda c: _verl_estimator(c.kl.loss_estimator)),

    Alias("advantage.gamma", f"{G}gamma"),
    Alias("advantage.lam", f"{G}lam"),
    Alias("advantage.divide_by_std", f"{G}norm_adv_by_std_in_grpo"),
    Alias("advantage.filter_groups", f"{G}filter_groups.enable"),
    Alias("advantage.max_refills", f"{G}filter_groups.max_num_gen_batches", (),
          lambda value: max(1, value - 1) if isinstance(value, int) and value > 0 else NOTHING,
          lambda c: c.advantage.max_refills + 1),

    Alias("eval.every_steps", "trainer.test_freq", (), _positive,
          lambda c: c.eval.every_steps or (NOTHING if c.epochs else max(1, c.steps // 4))),
    Alias("eval.prompts", "data.val_max_samples", (), _positive, lambda c: NOTHING),
    Alias("eval.n", f"{R}rollout.val_kwargs.n"),
    Alias("eval.greedy", f"{R}rollout.val_kwargs.do_sample", (), lambda value: not _flag(value),
          lambda c: not c.eval.greedy, default=False),
    Alias("checkpoint.every_steps", "trainer.save_freq", (), _positive),
    # The size of the cluster, and where it logs, stay with whoever launches verl.
    Alias("workers", "trainer.n_gpus_per_node", (), _count, lambda c: NOTHING,
          combined=(join.workers, "gpus")),
    Alias("workers", "trainer.nnodes", (), _count, lambda c: NOTHING,
          combined=(join.workers, "nodes")),
    Alias("strategy", f"{A}strategy", (), _strategy, lambda c: NOTHING, default="fsdp"),
    Alias("parallel.offload", f"{A}fsdp_config.param_offload", (), _flag,
          combined=(join.offload, "weights")),
    Alias("parallel.offload", f"{A}fsdp_config.optimizer_offload", (), _flag,
          combined=(join.offload, "optimizer")),
    Alias("tracking", "trainer.logger", (), _trackers, lambda c: NOTHING),
)
# fmt: on
