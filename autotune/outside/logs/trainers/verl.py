"""verl's log: its console and `file` loggers, its keys, and how to act on advice."""

import math
import re

from autotune.outside.logs.log_format import (
    LineFormat,
    LogRow,
    Resume,
    TrainerLog,
    json_object,
    number,
)

_ACTOR = "actor_rollout_ref.actor."
_RESUME = "trainer.resume_mode=resume_path\ntrainer.resume_from_path={quoted}"
_STEP = re.compile(r"(?<![\w/])step:(\d{1,12}) - (?=[^\s:][^:]*:\S)")


def _console(line: str) -> LogRow | None:
    """`step:12 - key:value - key:value`"""
    start = _STEP.search(line) if "step:" in line else None
    if start is None:
        return None
    items = (item.rpartition(":") for item in line[start.end() :].split(" - "))
    return LogRow({key: value for key, _, value in items}, int(start[1]))


def file_record(record: dict[str, object]) -> LogRow | None:
    """`{"step": 12, "data": {…}}`, where a NaN may be written as null."""
    step, data = number(record.get("step")), record.get("data")
    if step is None or not math.isfinite(step) or not isinstance(data, dict):
        return None
    return LogRow({key: math.nan if v is None else v for key, v in data.items()}, int(step))


def _jsonl(line: str) -> LogRow | None:
    return file_record(json_object(line)) if '"data"' in line else None


VERL = TrainerLog(
    "verl",
    line_formats=(LineFormat("verl-console", _console), LineFormat("verl-jsonl", _jsonl)),
    known_by=("critic/score/mean", "critic/rewards/mean"),
    keys={
        "reward": "critic/score/mean | critic/rewards/mean",
        "reward_max": "critic/score/max",
        "kl": "actor/reward_kl_penalty critic/kl actor/kl_loss",
        "update_kl": "actor/ppo_kl",
        "engine_kl": "rollout_corr/k3_kl rollout_corr/kl",
        "effective_sample_size": "rollout_corr/rollout_is_eff_sample_size",
        "entropy": "actor/entropy | actor/entropy_loss",
        "truncated": "response_length/clip_ratio",
        "turns": "num_turns/mean",
        "tool_calls": "tool_call_counts/mean",
        "policy_loss": "actor/pg_loss",
        "value_loss": "critic/vf_loss",
        "explained_variance": "critic/vf_explained_var",
        "clip_fraction": "actor/pg_clipfrac",
        "grad_norm": "actor/grad_norm",
        "critic_grad_norm": "critic/grad_norm",
        "lr": "actor/lr actor/lr(1e-4)",
        "kl_coef": "actor/reward_kl_penalty_coeff critic/kl_coeff actor/kl_coef",
        "host_memory_gb": "perf/cpu_memory_used_gb",
        "step_seconds": "timing_s/step",
    },
    settings={
        "lr": _ACTOR + "optim.lr={}",
        "kl": f"{_ACTOR}use_kl_loss=true\n{_ACTOR}kl_loss_coef={{}}",
        "length": "data.max_response_length={}",
        "entropy": _ACTOR + "entropy_coeff={}",
        "estimator": "algorithm.kl_penalty=low_var_kl",
        "correction": "algorithm.rollout_correction.rollout_is=token",
        "memory": _ACTOR + "ppo_micro_batch_size_per_gpu=<half>",
    },
    settings_if={
        # `kl_ctrl.kl_coef` does nothing at all unless the penalty is in the reward, as these show.
        "critic/kl": {"kl": "algorithm.kl_ctrl.kl_coef={}"},
        "actor/reward_kl_penalty": {"kl": "algorithm.kl_ctrl.kl_coef={}"},
        "actor/kl_loss": {"estimator": _ACTOR + "kl_loss_type=low_var_kl"},
        "use_dynamic_bsz=true": {"memory": _ACTOR + "ppo_max_token_len_per_gpu=<half>"},
    },
    resume=Resume(
        "<trainer.default_local_dir>/global_step_{step}",
        _RESUME,
        f"{_RESUME}\n'{_ACTOR}checkpoint.load_contents=[model,optimizer]'",
        "Without load_contents, verl keeps the old learning rate for good. With it, the old rate "
        "lasts one step and the schedule starts again from its beginning: confirm it in actor/lr.",
    ),
)
