"""OpenRLHF's log: its console, and how to act on advice. Its keys are the common names."""

import re

from autotune.outside.logs.log_format import ITEM, PAIR, LineFormat, LogRow, Resume, TrainerLog

_STEP = re.compile(r"Global step (\d{1,12}): (?=\{)")
_EPISODE_BAR = re.compile(r"Episode \[\d+/\d+\]:.*?\[[^\]]*?, (\w+=[^\]]*)\]")


def _console(line: str) -> LogRow | None:
    """`Global step 12: {'reward': 0.4, …}`"""
    start = _STEP.search(line) if "Global step" in line and "}" in line else None
    return LogRow(dict(ITEM.findall(line, start.end())), int(start[1])) if start else None


def _bar(line: str) -> LogRow | None:
    """Older releases show the step's metrics only at the end of the `Episode [1/3]` bar."""
    bar = _EPISODE_BAR.search(line) if "Episode [" in line else None
    return LogRow(dict(PAIR.findall(bar[1]))) if bar else None


OPENRLHF = TrainerLog(
    "openrlhf",
    line_formats=(
        LineFormat("openrlhf-console", _console),
        LineFormat("openrlhf-console", _bar, redrawn=True),
    ),
    known_by=("actor_lr policy_loss",),
    settings={
        "lr": "--actor_learning_rate {}",
        "kl": "--init_kl_coef {}",
        "length": "--generate_max_len {}",
        "entropy": "--entropy_loss_coef {}",
        "estimator": "--kl_estimator k3",
        "correction": "--enable_vllm_is_correction",
        "memory": "--micro_train_batch_size <half>",
    },
    resume=Resume(
        as_it_was="--load_checkpoint",
        with_new_lr="--pretrain <ckpt_path>/global_step{step}_hf",
        remark="That folder exists if the job had --save_hf_ckpt, and it becomes the reference "
        "model. Leave out --load_checkpoint, which restores the newest weights and the old rate.",
    ),
)
