"""The check at load time that a fast path computes what the model's own code does."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainer.models.placement import DevicePlacement
from trainer.sequences import Tokens

T = TypeVar("T")

_log = logging.getLogger(__name__)
_findings: dict[tuple[object, ...], Any] = {}


def probe_tokens(model: PreTrainedModel) -> Tokens:
    """Eight ordinary tokens. Special ones out of place magnify rounding errors fifty-fold."""
    size = model.config.get_text_config().vocab_size
    return tuple((size // 3 + step) % size for step in range(8))


def agrees(fast: Tensor, own: Tensor, placement: DevicePlacement) -> bool:
    return bool((fast.float() - own.float()).norm() <= placement.tolerance * own.float().norm())


def trusted(
    model: PreTrainedModel, placement: DevicePlacement, both: Callable[[], tuple[Tensor, Tensor]]
) -> bool:
    """Whether the fast result and the model's own, which `both` computes, are the same."""

    def check() -> bool:
        if same := agrees(*both(), placement):
            return same
        name = model.name_or_path
        _log.warning("The fast path does not reproduce %s, so it takes the slower plain one.", name)
        return False

    return once("trunk", model, placement, check)


def once(
    question: str, model: PreTrainedModel, placement: DevicePlacement, find: Callable[[], T]
) -> T:
    """What holds for a model holds for its copies, so later trials need not run it again."""
    key = question, type(model), model.name_or_path, model.config.to_json_string(), placement
    if key not in _findings:
        with torch.no_grad():
            _findings[key] = find()
    found: T = _findings[key]
    return found
