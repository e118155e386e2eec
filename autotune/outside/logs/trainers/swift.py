"""ms-swift's log. Its console and `logging.jsonl` are TRL's, with steps written `5/1000`."""

import shlex

from autotune.outside.logs.log_format import LoggedCheckpoint, Resume, TrainerLog


def _resume(checkpoint: LoggedCheckpoint | None, new_lr: bool) -> Resume:
    path = f"<output_dir>/checkpoint-{checkpoint.step if checkpoint else 'N'}"
    if checkpoint and checkpoint.path:
        path = shlex.quote(checkpoint.path)
    return [f"--resume_from_checkpoint {path}", *["--resume_only_model true"] * new_lr], []


SWIFT = TrainerLog(
    "swift",
    known_by=("global_step/max_steps",),
    keys={"step": "global_step/max_steps"},
    settings={
        "lr": "--learning_rate {}",
        "kl": "--beta {}",
        "length": "--max_completion_length {}",
        "memory": "--per_device_train_batch_size <half> --gradient_accumulation_steps <twice>",
    },
    resume=_resume,
)
