"""DeepSpeed-Chat's console: a step's losses on one line, and its reward on the next."""

import re

from autotune.outside.logs.log_format import LineFormat, LogRow, TrainerLog

_LOSSES = re.compile(
    r"(?i)epoch: (\d+) ?\| ?step: (\d{1,12}) ?\| ?ppo.ep\w*: \d+ ?\| ?"
    r"act\w*.loss: ([^\s|]+) ?\| ?cri\w*.loss: ([^\s|]+)"
)
_REWARD = re.compile(r"[aA]verage reward score: (\S+)")


def _console(line: str) -> LogRow | None:
    if start := _LOSSES.match(line):
        values = {"epoch": start[1], "actor_loss": start[3], "critic_loss": start[4]}
        return LogRow(values, int(start[2]), "first")
    reward = _REWARD.match(line)
    return LogRow({"average reward score": reward[1]}, part="last") if reward else None


DEEPSPEED_CHAT = TrainerLog(
    "deepspeed-chat",
    line_formats=(LineFormat("deepspeed-chat-console", _console),),
    settings={
        "lr": "--actor_learning_rate {}",
        "kl": "in ppo_trainer.py, self.kl_ctl={}",
        "length": "--max_answer_seq_len {}",
        "memory": "--per_device_training_batch_size <half>",
    },
)
