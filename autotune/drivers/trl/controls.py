"""Everything that reaches inside a TRL `GRPOTrainer`: its knobs, its state and its last batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.interface import Knobs

_ADAM_COPIES = 3
"""A weight and its two moments."""
_PROBED_SHARE = 0.25

TrlSnapshot = dict[str, Any]


@dataclass(frozen=True)
class ProbedBatch:
    """Some of a step's responses, with their log-probabilities from before it."""

    tokens_BL: Tensor
    attention_BL: Tensor
    mask_BT: Tensor
    logprobs_BT: Tensor


class TrlControls:
    """Made once training has begun, when the optimizer and its schedule exist."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # accelerate's wrapper would unscale the gradients a second time on a retry.
        self._optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self._schedule = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
        self.sharded = bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        """Then no process holds the whole state, and none can copy it."""
        self.policy_step = 0

    @property
    def adjustable(self) -> frozenset[str]:
        # With `beta=0` TRL keeps no reference model, so there is no penalty to raise.
        able = {"kl_coef": self._trainer.beta != 0, "lr": hasattr(self._schedule, "base_lrs")}
        return frozenset(name for name in able if able[name])

    @property
    def knobs(self) -> Knobs:
        rates = getattr(self._schedule, "base_lrs", [self._trainer.args.learning_rate])
        return Knobs(lr=float(rates[0]), kl_coef=float(self._trainer.beta), kl_estimator="k3")

    @property
    def scheduled_lr(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def set_knobs(self, knobs: Knobs) -> None:
        old = self.knobs.lr
        if (factor := knobs.lr / old) != 1:
            # In this order, so that `knobs` reads back exactly what was set.
            self._schedule.base_lrs = [rate / old * knobs.lr for rate in self._schedule.base_lrs]
            self._schedule._last_lr = [rate * factor for rate in self._schedule._last_lr]
            for group in self._optimizer.param_groups:
                group["lr"] = group["lr"] * factor
        self._trainer.beta = knobs.kl_coef
        if fused := getattr(self._trainer, "liger_loss", None):
            fused.beta = knobs.kl_coef

    @property
    def snapshot_bytes(self) -> int:
        return _ADAM_COPIES * sum(weight.nbytes for weight in self._weights())

    def snapshot(self, *, weights_only: bool = False) -> TrlSnapshot:
        state, weights = self._optimizer.state, list(self._weights())
        moments = [
            None if weights_only else {k: _to_host(v) for k, v in state.get(weight, {}).items()}
            for weight in weights
        ]
        return {
            "policy_step": self.policy_step,
            "weights": [_to_host(weight) for weight in weights],
            "moments": moments,
        }

    @torch.no_grad()
    def restore(self, snapshot: TrlSnapshot) -> None:
        """The schedule moves on, like the data: TRL's own step count cannot go back."""
        self.policy_step = snapshot["policy_step"]
        saved = zip(self._weights(), snapshot["weights"], snapshot["moments"], strict=True)
        for weight, value, moments in saved:
            weight.copy_(value)
            if moments is None:  # They were not copied, and keep the gradients that they have seen.
                continue
            state = self._optimizer.state[weight]
            if not moments:
                state.clear()
            for name, moment in moments.items():
                if isinstance(state.get(name), Tensor):
                    state[name].copy_(moment)
                else:
                    state[name] = (
                        moment.to(weight.device, copy=True) if torch.is_tensor(moment) else moment
                    )

    def save(self, folder: Path, snapshot: TrlSnapshot | None = None) -> None:
        torch.save(snapshot, folder / "snapshot.pt")

    def load_snapshot(self, folder: Path) -> TrlSnapshot:
        snapshot: TrlSnapshot = torch.load(folder / "snapshot.pt", weights_only=True, mmap=True)
        return snapshot

    def forget_rollouts(self) -> None:
        """After a rollback: they came from the discarded policy, whose weights vLLM also holds."""
        self._trainer._buffered_inputs = None
        self._trainer._last_loaded_step = -1

    def drop_broken_gradients(self) -> bool:
        """The optimizer skips a weight that has no gradient."""
        sizes = [weight.grad.norm() for weight in self._weights() if weight.grad is not None]
        if self._trainer.accelerator.scaler or all(map(math.isfinite, sizes)):
            return False
        self._optimizer.zero_grad(set_to_none=True)
        return True

    def step_again(self) -> None:
        """Until the step ends, the weights still hold its gradients."""
        self._optimizer.step()

    def probe(self) -> ProbedBatch | None:
        """`None` where the batch holds more than text."""
        trainer = self._trainer
        batch = trainer._buffered_inputs[(trainer._step - 1) % len(trainer._buffered_inputs)]
        if batch.get("pixel_values") is not None:
            return None
        responses = len(batch["prompt_ids"]) * trainer.args.gradient_accumulation_steps
        rows = slice(math.ceil(responses * _PROBED_SHARE))
        tokens_BL = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)[rows]
        attention_BL = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)[rows]
        mask_BT = (batch["completion_mask"] * batch.get("tool_mask", 1))[rows].bool()
        before_BT = self._logprobs(tokens_BL, attention_BL, mask_BT.shape[1])
        return ProbedBatch(tokens_BL, attention_BL, mask_BT, before_BT)

    def update_kl(self, probe: ProbedBatch) -> float:
        """k3 between the policy that `probe` saw and the current one, the same in every process."""
        after_BT = self._logprobs(probe.tokens_BL, probe.attention_BL, probe.mask_BT.shape[1])
        gap_N = (after_BT - probe.logprobs_BT)[probe.mask_BT].clamp(-20, 20)
        k3_N = (gap_N.exp() - gap_N - 1).clamp(max=10)
        sums = torch.stack([k3_N.sum(), k3_N.new_tensor(len(k3_N))])
        total, tokens = self._trainer.accelerator.reduce(sums, "sum").tolist()
        return float(total / max(tokens, 1))

    @torch.no_grad()
    def _logprobs(self, tokens_BL: Tensor, attention_BL: Tensor, length: int) -> Tensor:
        trainer, model = self._trainer, self._trainer.model
        was_training = model.training
        model.eval()  # dropout would show as movement
        try:
            found = trainer._get_per_token_logps_and_entropies(
                model, tokens_BL, attention_BL, length
            )
        finally:
            model.train(was_training)
        logprobs_BT: Tensor = found[0].float()
        return logprobs_BT

    def _weights(self) -> Iterator[Tensor]:
        for group in self._optimizer.param_groups:
            yield from group["params"]


def _to_host(value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
