"""What a model computed when it was saved, so that whoever loads it can tell it is the same."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from trainer.errors import InputError
from trainer.models.packed.agreement import probe_tokens
from trainer.models.placement import CPU

_FILE = ".evidence.json"
# Adapters may train on a rounded base. The base alone shows what that costs, on these few tokens.
_ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class Evidence:
    base_checksum: int
    """Of the model that the run started from."""
    logprobs: tuple[float, ...] = ()
    """A checkpoint has none."""
    base_logprobs: tuple[float, ...] = ()
    """With the adapter switched off, if there is one."""
    quantization: str | None = None

    @classmethod
    def of(cls, model: Any, base_checksum: int, quantization: str | None = None) -> Self:
        """`model` is transformers' own, or peft's wrapper of it."""
        if not hasattr(model, "disable_adapter"):
            return cls(base_checksum, _logprobs(model))
        with model.disable_adapter():
            base_logprobs = _logprobs(model)
        return cls(base_checksum, _logprobs(model), base_logprobs, quantization)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return TypeAdapter(cls).validate_json((folder / _FILE).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{folder / _FILE} is damaged; put back a sound copy") from None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(TypeAdapter(Evidence).dump_json(self))

    def check_base(self, base: Any) -> None:
        if checksum(base.parameters()) != self.base_checksum:
            raise InputError(
                f"{base.name_or_path} is not the model that the run started from: its weights "
                "differ. Put that model back, or name it in the run's model.path and model.revision"
            )

    def check(self, model: Any, name: object) -> None:
        now = Evidence.of(model, self.base_checksum)
        rounding = _gap(now.base_logprobs, self.base_logprobs) if now.base_logprobs else 0
        gap, size = _gap(now.logprobs, self.logprobs), float(torch.tensor(now.logprobs).norm())
        if not gap <= CPU.tolerance * size + _ROUNDING_MARGIN * rounding:
            raise InputError(
                f"{name} does not load as the model that was trained: its log-probabilities are "
                f"{gap:.2g} away. Use the run's versions of transformers and peft (in result.json)"
            )


def checksum(weights: Iterable[Tensor]) -> int:
    """The same in any precision, on any device, and however the weights are named or joined."""
    return (
        sum(int(w.detach().bfloat16().view(torch.int16).sum(dtype=torch.int32)) for w in weights)
        % 2**32
    )


@torch.no_grad()
def _logprobs(model: Any) -> tuple[float, ...]:
    tokens_L = torch.tensor(probe_tokens(model), device=model.device)
    matmul = torch.backends.cuda.matmul
    tf32, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        logits_LV = model(input_ids=tokens_L[None], use_cache=False).logits[0]
    finally:
        matmul.allow_tf32 = tf32
    return tuple(logits_LV.float().log_softmax(1)[:, tokens_L].flatten().tolist())


def _gap(first: tuple[float, ...], second: tuple[float, ...]) -> float:
    return float(torch.dist(torch.tensor(first), torch.tensor(second)))
