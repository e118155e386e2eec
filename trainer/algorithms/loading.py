"""From a name to its estimator or loss. What a user's function returns is checked."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from trainer.algorithms.base import (
    AdvantageInputs,
    Advantages,
    Estimator,
    LossInputs,
    PolicyLoss,
    TokenLosses,
)
from trainer.algorithms.registry import algorithm_named, check_file, in_file
from trainer.errors import InputError
from trainer.step.out_of_memory import is_allocation_failure

InputsT = TypeVar("InputsT", AdvantageInputs, LossInputs)


def load_estimator(name: str) -> Estimator:
    algorithm = algorithm_named(name)
    if not in_file(name):
        return cast(Estimator, resolve_name(f"trainer.algorithms.advantages.{algorithm.estimator}"))
    own = _UserFunction("algorithm", name)
    for need in ("needs_critic", "needs_groups"):
        if getattr(own.function, need, False) != getattr(algorithm, need):
            raise own.error(f"must have `@{need}`, by that name, above its `def` in that file")

    def estimate(inputs: AdvantageInputs) -> Advantages:
        advantages, returns = own(inputs)
        if algorithm.needs_critic and returns is None:
            raise own.error("has a critic, so it must return Advantages(advantages, returns)")
        sound = bool((inputs.rewards_BT + inputs.values_BT).isfinite().all())

        def checked(result: object, what: str) -> Tensor:
            result_BT = own.by_token(result, inputs.mask_BT, what).detach()
            if sound and not result_BT.isfinite().all():
                raise own.error(f"returned {what} that are not finite; does it divide by zero?")
            return result_BT

        returns_BT = checked(returns, "returns") if algorithm.needs_critic else None
        return Advantages(checked(advantages, "advantages"), returns_BT)

    return estimate


def load_loss(name: str) -> PolicyLoss:
    if not in_file(name):
        return cast(PolicyLoss, resolve_name(f"trainer.algorithms.losses.{name}:policy_loss"))
    own = _UserFunction("actor.loss", name)

    def policy_loss(inputs: LossInputs) -> TokenLosses:
        losses, clipped = own(inputs)
        losses_BT = own.by_token(losses, inputs.mask, "losses")
        if not losses_BT.requires_grad:
            raise own.error("returned losses that have no gradient: use `inputs.logprobs`")
        clipped = torch.zeros_like(inputs.mask) if clipped is None else clipped
        return TokenLosses(losses_BT, own.by_token(clipped, inputs.mask, "clip marks").bool())

    return policy_loss


class _UserFunction:
    def __init__(self, key: str, name: str) -> None:
        check_file(key, name)
        place = in_file(name)
        assert place is not None
        self._label, self._path = f"{key}: {name}", place[0].absolute()
        spec = importlib.util.spec_from_file_location(f"user_{key}".replace(".", "_"), self._path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Last, so that a neighbour such as `datasets.py` cannot shadow what the trainer imports.
        if str(self._path.parent) not in sys.path:
            sys.path.append(str(self._path.parent))
        with self._blamed():
            # From the source: cached bytecode misses an edit that keeps the size within one second.
            exec(compile(self._path.read_bytes(), self._path, "exec"), vars(module))
        if not callable(getattr(module, place[1], None)):
            own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == spec.name]
            raise self.error(f"is no function; the file defines {', '.join(own) or 'none'}")
        self.function: Callable[[Any], object] = getattr(module, place[1])

    def __call__(self, inputs: InputsT) -> tuple[object, object]:
        """It gets copies, which it may change, and may leave out the second of its results."""
        copies: dict[str, Any] = {
            name: value.clone() for name, value in vars(inputs).items() if isinstance(value, Tensor)
        }
        with self._blamed():
            result = self.function(replace(inputs, **copies))
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)

    def by_token(self, result: object, mask_BT: Tensor, what: str) -> Tensor:
        """With zeros on padding. A column stands for every token of its response."""
        rows, width = mask_BT.shape
        if not isinstance(result, Tensor) or result.shape not in ((rows, width), (rows, 1)):
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise self.error(
                f"must return {what} as a tensor of responses × tokens, ({rows}, {width}), or of "
                f"responses × 1, but returned {got[:80]}"
            )
        return result.float().where(mask_BT, 0)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._label} {problem}")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_allocation_failure(error):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if Path(frame.filename) == self._path]
            where = f" on line {lines[-1]}" if lines else ""
            raise self.error(f"raised {type(error).__name__}{where}: {error}") from error
