"""The check at load time that a fast path computes what the model's own code does."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainer.models.packed.trunk import Trunk
from trainer.models.placement import DevicePlacement
from trainer.sequences import Tokens

T = TypeVar("T")
Both = Callable[[Trunk], tuple[Tensor, Tensor]]
"""Gives the fast result, and the model's own."""

_log = logging.getLogger(__name__)
_findings: dict[tuple[object, ...], Any] = {}


def probe_tokens(model: PreTrainedModel) -> Tokens:
    """Eight ordinary tokens. Special ones out of place magnify rounding errors fifty-fold."""
    size = model.config.get_text_config().vocab_size
    return tuple((size // 3 + step) % size for step in range(8))


def agrees(fast: Tensor, own: Tensor, placement: DevicePlacement) -> bool:
    return bool((fast.float() - own.float()).norm() <= placement.tolerance * own.float().norm())


def trusted(
    trunk: Trunk | None, model: PreTrainedModel, placement: DevicePlacement, both: Both
) -> Trunk | None:
    """The trunk, if it computes what the model does."""

    def check(trunk: Trunk) -> bool:
        if same := agrees(*both(trunk), placement):
            return same
        name = model.name_or_path
        _log.warning("The fast path does not reproduce %s, so it takes the slower plain one.", name)
        return False

    return trunk if trunk and once("trunk", model, placement, partial(check, trunk)) else None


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
