"""What to change, and how to resume, in the words of the trainer that wrote the log."""

import shlex
from dataclasses import dataclass
from typing import Literal

from autotune.doctor.causes import Cause, Remedy, likely_cause
from autotune.doctor.diagnosis import Diagnosis
from autotune.logs.checkpoints import Checkpoint
from autotune.logs.key_table import plain

Trainer = Literal["verl", "trl", "trl-ppo", "openrlhf", "autotune", "other"]

_ACTOR = "actor_rollout_ref.actor."
_SOME_FOLDER = "<checkpoint folder>/global_step_N"
_LR_CUT, _KL_RAISE, _LEAST_KL = 3, 4, 0.01
# Our key, OpenRLHF's flag, and plain words. verl's and TRL's names come from the table of aliases.
_NAMES: dict[Remedy, tuple[str, str | None, str]] = {
    "lr": ("actor.lr", "--actor_learning_rate", "learning rate"),
    "kl": ("kl.coef", "--init_kl_coef", "KL coefficient"),
    "length": ("rollout.max_response_tokens", "--generate_max_len", "response length limit"),
    "entropy_off": ("actor.entropy_coef", "--entropy_loss_coef", "entropy bonus"),
    "entropy_on": ("actor.entropy_coef", "--entropy_loss_coef", "entropy bonus"),
    "estimator": ("kl.estimator", "--kl_estimator", "KL estimator"),
}
_FIXED: dict[Remedy, dict[Trainer, str]] = {
    "correction": {
        "verl": "algorithm.rollout_correction.rollout_is=token",
        "trl": "vllm_importance_sampling_correction=True",
        "openrlhf": "--enable_vllm_is_correction",
        "autotune": "rollout.importance_cap=2",
        "other": "weight each token by its importance ratio to the rollout engine",
    },
    "memory": {
        "verl": f"{_ACTOR}ppo_micro_batch_size_per_gpu=<half>",
        "trl": "per_device_train_batch_size=<half> gradient_accumulation_steps=<twice>",
        "trl-ppo": "per_device_train_batch_size=<half> gradient_accumulation_steps=<twice>",
        "openrlhf": "--micro_train_batch_size <half>",
        "autotune": "model.gradient_checkpointing=true",
        "other": "halve the micro-batch",
    },
}


@dataclass(frozen=True)
class Advice:
    cause: str
    changes: list[str]
    """Settings as the trainer takes them. `<…>` stands for a value that the log does not give."""
    resume: list[str]
    """Overrides or commands that go on from the checkpoint, so that the changes take effect."""
    remarks: list[str]


def advise(diagnosis: Diagnosis) -> Advice | None:
    cause = likely_cause(diagnosis)
    if cause is None:
        return None
    trainer = _trainer(diagnosis)
    changes = [text for remedy in cause.remedies for text in _change(remedy, trainer, diagnosis)]
    resume, remarks = _resume(trainer, diagnosis, cause)
    if trainer == "verl" and "memory" in cause.remedies:
        remarks.append(
            f"With dynamic batches, lower {_ACTOR}ppo_max_token_len_per_gpu instead. If vLLM ran "
            "out, lower actor_rollout_ref.rollout.gpu_memory_utilization."
        )
    if trainer == "autotune" and diagnosis.trouble and diagnosis.verdict != "stalled":
        changes.append("watchdog.mode=auto")
    return Advice(cause.text, changes, resume, [*filter(None, [cause.check]), *remarks])


def _trainer(diagnosis: Diagnosis) -> Trainer:
    keys = {plain(use.key) for use in diagnosis.keys}
    if any(key.startswith("objective_") for key in keys):
        return "trl-ppo"
    if diagnosis.format.startswith("verl") or keys & {"critic_score", "critic_reward"}:
        return "verl"
    if diagnosis.format.startswith("openrlhf") or {"actor_lr", "policy_loss"} <= keys:
        return "openrlhf"
    if diagnosis.format.startswith("trl") or {"learning_rate", "completion_length"} <= keys:
        return "trl"
    return "autotune" if diagnosis.format == "autotune" else "other"


def _change(remedy: Remedy, trainer: Trainer, diagnosis: Diagnosis) -> list[str]:
    if remedy in _FIXED:
        return [_FIXED[remedy].get(trainer, _FIXED[remedy]["other"])]
    value, (ours, flag, words) = _value(remedy, trainer, diagnosis), _NAMES[remedy]
    if trainer == "other":
        return [f"{words}: {value.strip('<>')}"]
    if trainer == "openrlhf":
        return [f"{flag} {value}"]
    if trainer == "verl" and remedy == "kl" and not _penalty_in_reward(diagnosis):
        # With the penalty in the loss, verl's `kl_coef` does nothing at all.
        return [f"{_ACTOR}use_kl_loss=true", f"{_ACTOR}kl_loss_coef={value}"]
    name = ours if trainer == "autotune" else _their_name(remedy, ours, trainer)
    return [f"{name}={value}"] if name else []


def _their_name(remedy: Remedy, ours: str, trainer: Trainer) -> str | None:
    from autotune.config.alias_table import ALIASES  # Slow to import, and a sound run needs none.

    if trainer == "trl-ppo":
        return {"lr": "learning_rate", "kl": "kl_coef", "length": "response_length"}.get(remedy)
    if trainer == "trl" and remedy == "kl":
        return "beta"
    names = (a.verl if trainer == "verl" else a.trl for a in ALIASES if a.key == ours)
    return next(filter(None, names), None)


def _value(remedy: Remedy, trainer: Trainer, diagnosis: Diagnosis) -> str:
    context = diagnosis.context
    if remedy == "lr":
        return f"{context.lr / _LR_CUT:.2g}" if context.lr else "<a third of the old one>"
    if remedy == "kl":
        if context.kl_coef is None and any(use.signal == "kl" for use in diagnosis.keys):
            return "<4 times the old one>"
        if context.kl_coef is None and trainer in ("other", "trl-ppo", "openrlhf"):
            return f"<4 times the old one, and at least {_LEAST_KL}>"
        return f"{max(_KL_RAISE * (context.kl_coef or 0), _LEAST_KL):.2g}"
    if remedy == "length":
        longest = context.longest_response
        return f"{2 * longest:.0f}" if longest and longest % 1 == 0 else "<twice the old one>"
    if remedy == "estimator":
        return "low_var_kl" if trainer == "verl" else "k3"
    return "0" if remedy == "entropy_off" else "0.001"


def _penalty_in_reward(diagnosis: Diagnosis) -> bool:
    keys = {plain(use.key) for use in diagnosis.keys}
    return bool(keys & {"critic_kl", "actor_reward_kl_penalty"})


def _resume(trainer: Trainer, diagnosis: Diagnosis, cause: Cause) -> tuple[list[str], list[str]]:
    new_rate, checkpoint = "lr" in cause.remedies, diagnosis.checkpoint
    if diagnosis.verdict == "stalled" or not diagnosis.records:
        return [], []
    if trainer == "verl":
        return _resume_verl(checkpoint, new_rate)
    if trainer.startswith("trl"):
        return _resume_trl(checkpoint, new_rate)
    if trainer == "openrlhf" and new_rate:
        path = checkpoint.path if checkpoint and checkpoint.path else _SOME_FOLDER
        return [f"--pretrain {path.replace('/_actor/', '/')}_hf"], [
            "That folder exists if the job had --save_hf_ckpt, and it becomes the reference model. "
            "Leave out --load_checkpoint, which restores the newest weights and the old rate."
        ]
    return ["--load_checkpoint"] if trainer == "openrlhf" else [], []


def _resume_verl(checkpoint: Checkpoint | None, new_rate: bool) -> tuple[list[str], list[str]]:
    if checkpoint and checkpoint.path:
        path = shlex.quote(checkpoint.path)
    elif checkpoint:
        path = f"<trainer.default_local_dir>/global_step_{checkpoint.step}"
    else:
        path = _SOME_FOLDER
    overrides = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={path}"]
    if not new_rate:
        return overrides, []
    return [*overrides, f"'{_ACTOR}checkpoint.load_contents=[model,optimizer]'"], [
        "Without load_contents, verl keeps the old learning rate for good. With it, the old rate "
        "lasts one step and warm-up starts again: confirm it in actor/lr."
    ]


def _resume_trl(checkpoint: Checkpoint | None, new_rate: bool) -> tuple[list[str], list[str]]:
    step = checkpoint.step if checkpoint else "N"
    path = (checkpoint and checkpoint.path) or f"<output_dir>/checkpoint-{step}"
    if not new_rate:
        return [f"trainer.train(resume_from_checkpoint={path!r})"], []
    copy = f"{path}-restart"
    return [
        f"cp -r {shlex.quote(path)} {shlex.quote(copy)}",
        f"rm {shlex.quote(copy + '/scheduler.pt')}",
        f"trainer.train(resume_from_checkpoint={copy!r})",
    ], [
        "A saved schedule brings back the old learning rate. Without it the optimizer and the "
        "schedule start afresh: confirm it in learning_rate. Under DeepSpeed, load the weights as "
        "the model instead."
    ]
