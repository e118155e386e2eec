"""A run config as the arguments of TRL's `GRPOConfig`."""

import math
from collections.abc import Iterator

from autotune.config import keys
from autotune.config.run_config import RunConfig
from autotune.config.trl_names import ARGUMENTS
from autotune.outside.export import Export, in_effect, token_budget
from trainer.algorithms.registry import algorithm_named

_LOSS_TYPES = {
    "token-mean": "dapo",
    "seq-mean-token-mean": "grpo",
    "seq-mean-token-sum-norm": "dr_grpo",
}
_OVER_THE_BATCH = (
    "batch",
    "TRL has no REINFORCE++; the nearest is GRPO with rewards scaled over the batch.",
)
_AS_GRPO = {
    "rloo": (
        "none",
        "Unscaled, GRPO's advantages are RLOO's times (n - 1) / n; `RLOOTrainer` is exact.",
    ),
    "reinforce++": _OVER_THE_BATCH,
    "reinforce++-baseline": _OVER_THE_BATCH,
}
"""The `scale_rewards` that comes nearest to an algorithm, and what still differs."""
_GROUP = 8
"""TRL's own number of responses to a prompt, for a config that has no groups."""
_WORKED_OUT = (
    "algorithm steps epochs data.batch_size actor.mini_batch_size actor.betas actor.lr_schedule "
    "actor.lr_warmup_ratio actor.min_lr_ratio actor.loss_aggregation advantage.divide_by_std "
    "kl.coef kl.loss_coef kl.placement kl.loss_estimator model.max_tokens model.compile "
    "rollout.engine rollout.gpu_memory_utilization rollout.importance_cap actor.loss "
    "actor.lr_warmup_steps data.chat_template_kwargs reward.weights.function rollout.max_turns"
)
"""Keys that the functions below carry over, as they have no single counterpart."""


def to_trl(config: RunConfig) -> Export:
    flat = keys.flatten(config)
    settings: dict[str, object] = {
        name: flat[key] for key, name in ARGUMENTS.items() if in_effect(config, key)
    }
    settings |= _batches(config) | _loss(config) | _optimizer(config) | _engine(config)
    settings |= _inputs(config)
    export = Export.of(config, "TRL", settings, [*ARGUMENTS, *_WORKED_OUT.split()])
    export.warnings.extend(_warnings(config, export.missing))
    return export


def _inputs(config: RunConfig) -> dict[str, object]:
    settings: dict[str, object] = {}
    if arguments := config.data.chat_template_kwargs:
        settings["chat_template_kwargs"] = arguments
    if config.has_episodes:
        settings["max_tool_calling_iterations"] = config.rollout.max_turns - 1
    if config.eval.n > 1:
        settings["num_generations_eval"] = config.eval.n
    if (weights := config.reward.weights.function) != 1:
        each = weights if isinstance(weights, tuple) else [weights] * len(config.reward.functions)
        settings["reward_weights"] = list(each)
    return settings


def _batches(config: RunConfig) -> dict[str, object]:
    """TRL counts responses and optimizer updates, where we count prompts and rollout batches."""
    group = config.rollout.n if config.rollout.n > 1 else _GROUP
    batch = config.data.batch_size
    mini = config.actor.mini_batch_size or batch
    share = math.ceil(mini * group / config.workers)
    budget, longest = token_budget(config)
    fitting = range(1, min(share, budget // longest) + 1)
    micro = max(size for size in fitting if share % size == 0)
    updates = math.ceil(batch / mini)
    length = {"num_train_epochs": config.epochs} if config.epochs else {}
    return {
        "num_generations": group,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": share // micro,
        "steps_per_generation": share // micro * updates,
        **(length or {"max_steps": config.steps * updates * config.actor.epochs}),
    }


def _loss(config: RunConfig) -> dict[str, object]:
    kl = config.kl
    estimator = kl.estimator if kl.placement == "reward" else kl.loss_estimator
    settings: dict[str, object] = {
        "beta": kl.coef if kl.placement == "reward" else kl.coef_in_loss,
        # Weighted by the probability ratio, k3 has the gradient of k2 and of the `+` forms.
        "use_bias_correction_kl": estimator != "k3",
        "loss_type": _LOSS_TYPES.get(config.actor.loss_aggregation, "dr_grpo"),
        "scale_rewards": "group" if config.advantage.divide_by_std else "none",
        "disable_dropout": True,
    }
    if nearest := _AS_GRPO.get(config.algorithm):
        settings["scale_rewards"] = nearest[0]
    if config.actor.loss == "gspo":
        settings["importance_sampling_level"] = "sequence"
    elif config.actor.loss == "cispo":
        # There, `epsilon_high` is the cap on the ratio itself.
        settings |= {"loss_type": "cispo", "epsilon_high": 1 + config.actor.clip_high}
    return settings


def _optimizer(config: RunConfig) -> dict[str, object]:
    actor, batch = config.actor, config.data.batch_size
    updates = math.ceil(batch / (actor.mini_batch_size or batch)) * actor.epochs
    settings: dict[str, object] = {
        "adam_beta1": actor.betas[0],
        "adam_beta2": actor.betas[1],
        "lr_scheduler_type": "cosine" if actor.lr_schedule == "cosine" else "constant_with_warmup",
        # Below 1, it is a share of the run.
        "warmup_steps": actor.lr_warmup_steps * updates or min(actor.lr_warmup_ratio, 0.999),
    }
    if actor.lr_schedule == "cosine" and actor.min_lr_ratio:
        settings["lr_scheduler_type"] = "cosine_with_min_lr"
        settings["lr_scheduler_kwargs"] = {"min_lr_rate": actor.min_lr_ratio}
    return settings


def _engine(config: RunConfig) -> dict[str, object]:
    settings: dict[str, object] = {"use_vllm": config.rollout.engine in ("vllm", "auto")}
    if settings["use_vllm"]:
        settings["vllm_gpu_memory_utilization"] = config.rollout.gpu_memory_utilization
        settings["vllm_importance_sampling_mode"] = "token_truncate"
        settings["vllm_importance_sampling_clip_max"] = config.rollout.importance_cap
    if config.model.dtype != "auto" or config.model.device == "cpu":
        settings["bf16"] = config.model.dtype == "bfloat16"
    if config.model.compile:
        settings["torch_compile"] = True
    return settings


def _warnings(config: RunConfig, missing: list[str]) -> Iterator[str]:
    kl, actor = config.kl, config.actor
    if (algorithm := algorithm_named(config.algorithm)).needs_critic:
        used = f"This run used {algorithm.title}."
        yield f"{used} GRPO has no critic, so these values are only a starting point."
    if nearest := _AS_GRPO.get(config.algorithm):
        yield nearest[1]
    if config.actor.loss == "cispo":
        yield "TRL's CISPO has no lower clip, and always takes the mean over tokens."
    if config.rollout.n == 1:
        yield f"GRPO needs groups, so each prompt gets {_GROUP} responses and not one."
    if kl.placement != "loss" and kl.coef:
        yield (
            "TRL puts the KL penalty in the loss only, where the same coefficient has another "
            "strength than in the reward."
        )
    if kl.controller != "fixed":
        yield f"TRL's `beta` never adapts, where here the {kl.controller} controller moves it."
    if kl.placement != "reward" and kl.loss_estimator in ("k1", "abs"):
        yield f"TRL estimates KL with k3, not {kl.loss_estimator}."
    if actor.loss_aggregation not in _LOSS_TYPES:
        yield f"TRL has no {actor.loss_aggregation} loss; `dr_grpo` differs by a constant factor."
    mini = actor.mini_batch_size or config.data.batch_size
    if config.data.batch_size % mini or mini * config.rollout.n % config.workers:
        yield "TRL needs mini-batches that divide evenly, so the batch was rounded up."
    if config.workers > 1:
        yield f"The batch sizes are for {config.workers} processes."
    if any(item.startswith(("model.", "data.", "reward.")) for item in missing):
        yield "Pass the model, its adapters, the data and the rewards to `GRPOTrainer`."
