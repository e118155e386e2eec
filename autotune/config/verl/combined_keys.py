"""Our settings that several of verl's keys give only together.

Each function takes the verl values that one layer holds, and `below`: our keys as the user's lower
layers set them, which stand in for a value that is missing.
"""

from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]


def length(below: Values, steps: Any = None, epochs: Any = None) -> Values:
    return {"epochs": epochs} if steps is None else {"steps": steps, "epochs": None}


def kl_placement(below: Values, reward: bool | None = None, loss: bool | None = None) -> Values:
    before = below.get("kl.placement")
    if reward is None:
        # Before 0.4, verl put the penalty in the reward unless `use_kl_loss` was on.
        reward = not loss if before is None else before != "loss"
    if loss is None:
        loss = before in ("loss", "both")
    if loss:
        return {"kl.placement": "both" if reward else "loss"}
    return {"kl.placement": "reward"} if reward else {"kl.placement": "reward", "kl.coef": 0.0}


def clips(below: Values, **given: Any) -> Values:
    sides = {f"actor.clip_{side}": given.get(side, given.get("both")) for side in ("low", "high")}
    return {key: value for key, value in sides.items() if value is not None}


def long_prompts(below: Values, drop: bool = False, truncation: str = "error") -> Values:
    return {"data.long_prompts": "filter" if drop else truncation}


def reward_function(below: Values, path: Any = None, name: Any = None) -> Values:
    if path is None and isinstance(function := below.get("reward.function"), str):
        path = function.rsplit(":", 1)[0]
    return {"reward.function": f"{path}:{name or 'compute_score'}"} if path is not None else {}


def reward_model(below: Values, enable: bool = True, path: Any = None) -> Values:
    if enable:
        return {} if path is None else {"reward.model": path}
    return {"reward.model": None} if below.get("reward.model") else {}


def overlong_buffer(below: Values, enable: bool = True, tokens: Any = None) -> Values:
    tokens = tokens if enable else 0
    return {} if tokens is None else {"reward.overlong_buffer_tokens": tokens}


def workers(below: Values, gpus: int | None = None, nodes: int = 1) -> Values:
    """verl's default is 8 GPUs on a node."""
    return {"workers": (gpus or 8) * nodes} if gpus or nodes > 1 else {}


def offload(below: Values, **given: bool) -> Values:
    wanted = any(given.values())
    return {"parallel.offload": wanted} | ({"strategy": "fsdp2"} if wanted else {})


def warmup(section: str, below: Values, ratio: Any = None, steps: Any = None) -> Values:
    """As a share of the run where its length is known, which is how existing folders hold it."""
    if steps is None:
        return {f"{section}.lr_warmup_ratio": ratio}
    if isinstance(steps, int) and isinstance(below.get("steps"), int):
        return {f"{section}.lr_warmup_ratio": min(1.0, steps / below["steps"])}
    return {f"{section}.lr_warmup_steps": steps}


def lora(below: Values, **given: Any) -> Values:
    """verl's Megatron engine has keys of its own for LoRA, which win where their rank is set."""
    if given.get("megatron_rank"):
        rank, alpha = given["megatron_rank"], given.get("megatron_alpha", 32)
        return {"model.lora_rank": rank, "model.lora_alpha": alpha}
    alpha = given.get("alpha", given.get("megatron_alpha"))
    found = {
        "model.lora_rank": given.get("rank", given.get("megatron_rank")),
        "model.lora_alpha": alpha,
    }
    return {key: value for key, value in found.items() if value is not None}


def adapter(below: Values, path: Any) -> Values:
    """verl measures KL against the model with its adapters switched off."""
    return {"model.adapter": path, "model.reference": "base"}
