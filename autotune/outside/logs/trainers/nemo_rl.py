"""NeMo-RL's console: a banner for each step, and then a bullet for each result."""

import re

from autotune.outside.logs.log_format import LineFormat, LogRow, TrainerLog

_BANNER = re.compile(r"={5,} (Step|Epoch) (\d{1,12})/(\d{1,12}) ={5,}$")
_BULLET = re.compile(r"• ([A-Za-z ]+): (\S+)$")
_RESULTS = ("Loss", "Generation KL Error", "Avg Reward", "Avg Total Reward")


def _console(line: str) -> LogRow | None:
    if bullet := _BULLET.match(line):
        label, value = bullet.groups()
        if label == "Accuracy":
            return LogRow({"Validation Accuracy": value}, part="next")
        if label == "Mean Generation Length":
            return LogRow({label: value}, part="last")
        return LogRow({label: value}, part="next") if label in _RESULTS else None
    if banner := _BANNER.match(line):
        if banner[1] == "Epoch":  # Steps start again with each epoch.
            return LogRow({"epoch": banner[2], "total_epochs": banner[3]})
        return LogRow({"total_steps": banner[3]}, int(banner[2]), "first")
    return LogRow({}, 0, "first") if line.endswith("Starting validation at step 0...") else None


NEMO_RL = TrainerLog(
    "nemo-rl",
    line_formats=(LineFormat("nemo-rl-console", _console),),
    known_by=("train/gen_kl_error",),
    keys={"engine_kl": "train/gen_kl_error Generation_KL_Error"},
    settings={
        "lr": "policy.optimizer.kwargs.lr={}",
        "kl": "loss_fn.reference_policy_kl_penalty={}",
        "length": "policy.max_total_sequence_length={}",
        "estimator": "loss_fn.reference_policy_kl_type=k3",
        "correction": "loss_fn.use_importance_sampling_correction=true",
        "memory": "policy.train_micro_batch_size=<half>",
    },
)
