"""verl's settings that change what is learned and have no counterpart here.

Any other key of verl's that `key_table` lacks only changes speed, memory, validation or logging.
"""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from autotune.config.verl.key_table import A, G, R

Harmless = Callable[[Any, Mapping[str, Any]], bool]
"""Given a value and the settings beside it, whether verl would learn as we do."""


def _one_of(*values: object) -> Harmless:
    texts = {str(value).lower() for value in values}
    return lambda value, _: value in values or str(value).lower() in texts


def _same_as(key: str, default: object) -> Harmless:
    return lambda value, beside: bool(value == beside.get(key, default))


def _unless(key: str, *off: object) -> Harmless:
    """The setting does nothing while `key` is unset, or one of `off`."""
    return lambda _, beside: _one_of(None, *off)(beside.get(key), beside)


def _either(*tests: Harmless) -> Harmless:
    return lambda value, beside: any(test(value, beside) for test in tests)


def _holds_a_sequence(tokens: Any, beside: Mapping[str, Any]) -> bool:
    lengths = [beside.get(f"data.max_{part}_length", 512) for part in ("prompt", "response")]
    return all(isinstance(n, int) for n in (tokens, *lengths)) and tokens >= sum(lengths)


_UNSET, _OFF = _one_of(), _one_of(False, 0, "disabled")
_OPTIM = f"{A}optim.{{0}} critic.optim.{{0}}"
_MODEL = f"{R}model.{{0}} critic.model.{{0}}"

# What it asks for, the keys as patterns, and when it is harmless. The first match counts.
# fmt: off
UNSUPPORTED: list[tuple[str, str, Harmless]] = [
    # A script names this column only for a vision model, but a whole config names all three.
    ("images", "data.image_key", lambda _, beside: "data.video_key" in beside),
    ("videos", "data.video_key data.audio_key", lambda _, beside: "data.image_key" in beside),
    ("images", f"{A}freeze_vision_tower {R}rollout.limit_images data.mm_processor_kwargs.*", _OFF),
    ("verl's own multi-turn rollouts", f"{R}rollout.multi_turn.enable", _OFF),
    ("tools in verl's form (ours go in `rollout.tools`)",
     "*.tool_config_path *.function_tool_path *.interaction_config_path", _UNSET),
    ("an agent loop", f"{R}rollout.agent.default_agent_loop", _one_of("single_turn_agent")),
    ("an agent loop", f"{R}rollout.agent.agent_loop_config_path", _UNSET),
    ("a teacher model", "distillation.enabled", _OFF),
    ("asynchronous training", "trainer.v1.trainer_mode", _one_of("sync")),
    ("stored rollouts", f"{R}rollout.skip_rollout skip.*.enable", _OFF),
    ("no training", "trainer.val_only", _OFF),
    ("one of verl's checkpoints", "trainer.resume_mode", _one_of("auto", "disable")),

    ("a data set class", "data.custom_cls.path data.datagen.path", _UNSET),
    ("a sampler of prompts", "data.sampler.class_path *.custom_sampler.path", _UNSET),
    ("a part of the prompts", "data.train_max_samples", _one_of(-1)),
    ("another batch size for sampling", "data.gen_batch_size",
     _either(_same_as("data.train_batch_size", 1024),
             lambda _, beside: beside.get(f"{G}filter_groups.enable") is True)),
    ("a cut that does not keep a prompt's end", "data.truncation",
     _either(_one_of("error", "left"),
             lambda _, beside: beside.get("data.filter_overlong_prompts") is True)),
    ("another tokenizer or template",
     f"data.tokenizer {R}model.tokenizer_path {R}model.custom_chat_template", _UNSET),

    ("greedy training responses", f"{R}rollout.do_sample", _one_of(True)),
    ("responses that never end", f"{R}rollout.ignore_eos", _OFF),
    ("another way to sample", f"{R}rollout.use_fire_sampling {R}rollout.over_sample_rate", _OFF),
    ("a second length limit", f"{R}rollout.response_length",
     _same_as("data.max_response_length", 512)),
    ("a second length limit", f"{R}rollout.max_model_len", _holds_a_sequence),
    ("another kind of quantization", f"{R}rollout.quantization *.qat.enable", _OFF),
    ("weights for whole sequences", f"{G}rollout_correction.rollout_is", _one_of("token")),
    ("a range of importance weights", f"{G}rollout_correction.rollout_is_threshold",
     _either(lambda value, _: "_" not in str(value), _unless(f"{G}rollout_correction.rollout_is"))),
    ("another rollout correction",
     "*.rollout_rs *.rollout_token_veto_threshold *.rollout_correction.bypass_mode "
     "*.rollout_is_batch_normalize *.rollout_correction.use_policy_gradient", _OFF),

    ("another reward manager", "reward.reward_manager.name reward_model.reward_manager",
     _one_of("naive", "dapo")),
    ("another reward manager", "reward.reward_manager.module.path *.reward_loop_module_path",
     _UNSET),
    ("a code sandbox", "*sandbox_fusion.url", _UNSET),
    ("graders chosen by another column", "data.reward_fn_key", _one_of("data_source")),
    ("an overlong penalty before another limit", "*.reward_kwargs.max_resp_len",
     _same_as("data.max_response_length", 512)),
    ("an option of the reward manager", "reward.reward_kwargs.* reward_model.reward_kwargs.*",
     _UNSET),
    ("groups filtered by another metric", f"{G}filter_groups.metric",
     _either(_one_of("acc", "score", "seq_reward"), _unless(f"{G}filter_groups.enable", False))),
    ("reweighted samples", f"{G}use_pf_ppo", _OFF),
    ("another scale of the loss", f"{A}loss_scale_factor critic.loss_scale_factor", _UNSET),

    ("another optimizer", f"{_OPTIM.format('optimizer')} {_OPTIM.format('name')}",
     _one_of("adamw", "adam")),
    ("another epsilon for Adam", _OPTIM.format("eps"), _one_of(1e-8)),
    ("an option of the optimizer", "*.optim.override_optimizer_config.*", _UNSET),
    ("another schedule", _OPTIM.format("num_cycles"), _one_of(0.5)),
    ("another schedule", f"{_OPTIM.format('lr_warmup_init')} {_OPTIM.format('lr_decay_steps')}",
     _OFF),
    ("another schedule", _OPTIM.format("weight_decay_incr_style"), _one_of("constant")),
    ("a least learning rate", f"{A}optim.min_lr",
     _either(_OFF, _unless(f"{A}optim.lr_decay_style", "constant"))),
    ("a least learning rate", "critic.optim.min_lr",
     _either(_OFF, _unless("critic.optim.lr_decay_style", "constant"))),

    ("a critic with its own epochs", "critic.ppo_epochs", _same_as(f"{A}ppo_epochs", 1)),
    ("a critic with its own mini-batch", "critic.ppo_mini_batch_size",
     _same_as(f"{A}ppo_mini_batch_size", 256)),
    ("a critic with its own aggregation", "critic.loss_agg_mode",
     _same_as(f"{A}loss_agg_mode", "token-mean")),
    ("a critic with its own LoRA rank", "critic.model.lora_rank critic.model.lora.rank",
     _either(_OFF, _same_as(f"{R}model.lora_rank", 0), _same_as(f"{R}model.lora.rank", 0))),
    ("another reference model", f"{R}ref.model.path", _same_as(f"{R}model.path", None)),
    ("another kind of adapter", _MODEL.format("lora.type"), _one_of("lora")),
    ("dropout in the adapters", _MODEL.format("lora.dropout"), _OFF),
    ("adapters on only some layers", f"{R}model.lora.target_modules",
     _one_of(["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"])),
    ("adapters on only some layers", f"{R}model.exclude_modules {R}model.lora.exclude_modules",
     _one_of([])),
    ("a changed model", f"{_MODEL.format('override_config.*')} {R}model.hf_config_path", _UNSET),
    ("multi-token prediction", _MODEL.format("mtp.enable_train"), _OFF),
    ("a loss on the experts' router", "*.moe_aux_loss_coeff *.moe_z_loss_coeff", _OFF),
    ("replayed routing of experts", "*.router_replay.mode *.enable_rollout_routing_replay", _OFF),
]
# fmt: on
_EXCEPTIONS = (
    "*.overlong_buffer_cfg.* *.attn_implementation *.override_optimizer_config.*offload* "
    "*_d2h_h2d *.use_precision_aware_optimizer *.fused *.foreach"
)
"""Inside the subtrees above, these are mapped, or change only speed or memory."""


def unsupported(key: str, value: object, beside: Mapping[str, object]) -> str | None:
    """What this setting asks for that we cannot do."""
    if value is None or _matches(key, _EXCEPTIONS):
        return None
    for what, patterns, harmless in UNSUPPORTED:
        if _matches(key, patterns):
            return None if harmless(value, beside) else what
    return None


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())
