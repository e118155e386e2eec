"""slime's log: a line for each rollout, then one for each optimizer step on it."""

import re

from autotune.outside.logs.log_format import ITEM, LineFormat, LogRow, Resume, TrainerLog

_LINE = re.compile(r"\b(rollout|step|eval) (\d{1,12}): (?=\{'(?:rollout|train|eval)/)")
_VALIDATION_SET = re.compile(r"eval/(?!step$)[^/]+(?<!-truncated_ratio)(?<!@\d)(?<!@\d\d)")


def _console(line: str) -> LogRow | None:
    """`rollout 3: {'rollout/raw_reward': 0.4}`, `step 12: {'train/loss': 0.1}`, `eval 3: {…}`"""
    start = _LINE.search(line) if ": {'" in line else None
    if start is None:
        return None
    values = dict(ITEM.findall(line, start.end()))
    if start[1] == "eval":
        scores = {f"{key}/score": v for key, v in values.items() if _VALIDATION_SET.fullmatch(key)}
        return LogRow(scores, int(start[2]))
    if start[1] == "rollout":
        values.pop("rollout/kl", None)  # All zeros, unless the penalty is in the reward.
        return LogRow(values, int(start[2]), "first")
    # Elsewhere a `kl_loss` may be scaled by its coefficient. slime's is not.
    if "train/kl_loss" in values:
        values["train/kl_loss (unscaled)"] = values.pop("train/kl_loss")
    return LogRow(values, part="next")


SLIME = TrainerLog(
    "slime",
    line_formats=(LineFormat("slime-console", _console),),
    keys={
        # `rollout/rewards` is normalised within each group, so it is always near 0.
        "reward": "rollout/raw_reward",
        "kl": "train/kl_loss(unscaled)",
        "lr": "train/lr-pg_0",
        "critic_grad_norm": "train/critic-grad_norm",
    },
    settings={
        "lr": "--lr {}",
        "kl": "--use-kl-loss\n--kl-loss-coef {}",
        "length": "--rollout-max-response-len {}",
        "entropy": "--entropy-coef {}",
        "estimator": "--kl-loss-type low_var_kl",
        "correction": "--use-tis",
        "memory": "--max-tokens-per-gpu <half>",
    },
    resume=Resume("", "--ckpt-step {step}", "--ckpt-step {step}\n--override-opt_param-scheduler"),
)
