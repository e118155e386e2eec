"""ms-swift's log. Its console and `logging.jsonl` are TRL's, with steps written `5/1000`."""

from autotune.outside.logs.log_format import Resume, TrainerLog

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
    resume=Resume(
        "<output_dir>/checkpoint-{step}",
        "--resume_from_checkpoint {quoted}",
        "--resume_from_checkpoint {quoted}\n--resume_only_model true",
    ),
)
