"""Everything that reaches inside a TRL `GRPOTrainer`: its knobs, its state and its last batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import broadcast, broadcast_object_list
from torch import Tensor

from trainer.algorithms.kl import HALF_PRECISION_KL, update_kl
from trainer.interface import TrainingResponse
from trainer.knobs import Knobs
from trainer.signals import Signals

_ADAM_COPIES = 3
"""A weight and its two moments."""
_PROBED_SHARE = 0.25

TrlSnapshot = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class ProbedBatch:
    """Some of a step's responses, with their log-probabilities from before it."""

    tokens_BL: Tensor
    attention_BL: Tensor
    mask_BT: Tensor
    logprobs_BT: Tensor
    advantages_BT: Tensor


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
        self._last_batches: object = None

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
        trained = _ADAM_COPIES * sum(weight.nbytes for weight in self._weights())
        return trained + sum(weight.nbytes for weight in self._moving_reference())

    def snapshot(self, *, weights_only: bool = False) -> TrlSnapshot:
        """Replicas are alike, so the first process keeps the values, and the others the shapes."""
        state, weights = self._optimizer.state, list(self._weights())
        place = "cpu" if self._trainer.is_world_process_zero() else "meta"

        def copy(value: object) -> object:
            return value.detach().to(place, copy=True) if isinstance(value, Tensor) else value

        moments = [
            None if weights_only else {k: copy(v) for k, v in state.get(weight, {}).items()}
            for weight in weights
        ]
        return {
            "policy_step": self.policy_step,
            "weights": [copy(weight) for weight in weights],
            "moments": moments,
            # It follows the policy only between steps, so an undo has no need of it.
            "reference": [] if weights_only else list(map(copy, self._moving_reference())),
        }

    @torch.no_grad()
    def restore(self, snapshot: TrlSnapshot) -> None:
        """The schedule moves on, like the data: TRL's own step count cannot go back."""
        self.policy_step = snapshot["policy_step"]
        for weight, value in zip(self._moving_reference(), snapshot["reference"], strict=False):
            weight.copy_(self._received(value))
        saved = zip(self._weights(), snapshot["weights"], snapshot["moments"], strict=True)
        for weight, value, moments in saved:
            weight.copy_(self._received(value))
            if moments is None:  # They were not copied, and keep the gradients that they have seen.
                continue
            state = self._optimizer.state[weight]
            if not moments:
                state.clear()
            for name, moment in moments.items():
                if not isinstance(moment, Tensor):
                    state[name] = moment
                elif name in state:
                    state[name].copy_(self._received(moment))
                else:
                    state[name] = self._received(moment).to(weight.device)

    def save(self, folder: Path, snapshot: TrlSnapshot | None = None) -> None:
        torch.save(snapshot, folder / "snapshot.pt")

    def load_snapshot(self, folder: Path) -> TrlSnapshot:
        snapshot: TrlSnapshot = torch.load(folder / "snapshot.pt", weights_only=True, mmap=True)
        return snapshot

    def forget_rollouts(self) -> None:
        """After a rollback: they came from the discarded policy, whose weights vLLM also holds."""
        self._trainer._buffered_inputs = None
        self._trainer._last_loaded_step = -1

    def update_engine(self) -> None:
        """After the last step, when no generation follows that would give vLLM the weights."""
        self.forget_rollouts()
        if self._trainer.use_vllm:
            self._trainer.vllm_generation.sync_weights()

    def new_responses(self) -> list[TrainingResponse]:
        """Those of every process, if they were generated since the last call."""
        trainer, logs = self._trainer, self._trainer._logs
        if trainer._buffered_inputs is self._last_batches:
            return []
        self._last_batches = trainer._buffered_inputs
        weights = dict(zip(trainer.reward_func_names, trainer.reward_weights.tolist(), strict=True))
        rows = zip(logs["prompt"], logs["completion"], logs["advantages"], strict=True)
        responses = []
        for row, (prompt, completion, advantage) in enumerate(rows):
            given = {name: logs["rewards"][name][row] for name in weights}
            parts = {name: value for name, value in given.items() if math.isfinite(value)}
            reward = sum(weights[name] * value for name, value in parts.items()) if parts else None
            group = row // trainer.num_generations
            texts = _text(prompt), _text(completion)
            unknown: Any = None  # whether it was cut off
            responses.append(TrainingResponse(*texts, reward, parts, advantage, group, unknown))
        return responses

    def of_first_process(self, value: T) -> T:
        return broadcast_object_list([value])[0]  # type: ignore[no-any-return]

    def drop_broken_gradients(self) -> bool:
        """The optimizer skips a weight that has no gradient."""
        sizes = [weight.grad.norm() for weight in self._weights() if weight.grad is not None]
        if self._trainer.accelerator.scaler or all(map(math.isfinite, sizes)):
            return False
        self._optimizer.zero_grad(set_to_none=True)
        return True

    def gradient_signals(self, probe: ProbedBatch | None) -> Signals:
        """What the pace must know before an update. Entropy is estimated from sampled tokens."""
        if probe is None:
            return Signals(0)
        gradients = [weight.grad for weight in self._weights() if weight.grad is not None]
        trainer = self._trainer
        rounds = trainer.args.bf16 or trainer.args.fp16 or trainer.model.dtype != torch.float32
        return Signals(
            0,
            grad_norm=float(torch.nn.utils.get_total_norm(gradients)),
            entropy=-self._mean_over_processes(probe.logprobs_BT[probe.mask_BT]),
            rounding_kl=HALF_PRECISION_KL if rounds else None,
        )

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
        # Spread over the batch, which newer releases of TRL sort by length.
        rows = slice(
            None, None, max(round(len(batch["prompt_ids"]) / (responses * _PROBED_SHARE)), 1)
        )
        tokens_BL = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)[rows]
        attention_BL = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)[rows]
        mask_BT = (batch["completion_mask"] * batch.get("tool_mask", 1))[rows].bool()
        before_BT = self._logprobs(tokens_BL, attention_BL, mask_BT.shape[1])
        advantages_BT = batch["advantages"][rows].reshape(len(mask_BT), -1)
        return ProbedBatch(tokens_BL, attention_BL, mask_BT, before_BT, advantages_BT)

    def update_kl(self, probe: ProbedBatch) -> float:
        """Between the policy that `probe` saw and the current one, the same in every process."""
        after_BT = self._logprobs(probe.tokens_BL, probe.attention_BL, probe.mask_BT.shape[1])
        moved_BT = update_kl(probe.logprobs_BT, after_BT, probe.advantages_BT)
        return self._mean_over_processes(moved_BT[probe.mask_BT])

    def _mean_over_processes(self, values_N: Tensor) -> float:
        sums = torch.stack([values_N.sum(), values_N.new_tensor(len(values_N))])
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

    def _received(self, kept: Tensor) -> Tensor:
        """A copy of the first process's tensor, on this one's device."""
        value = torch.empty(kept.shape, dtype=kept.dtype, device=self._trainer.accelerator.device)
        return broadcast(value if kept.is_meta else value.copy_(kept))  # type: ignore[no-any-return]

    def _weights(self) -> Iterator[Tensor]:
        for group in self._optimizer.param_groups:
            yield from group["params"]

    def _moving_reference(self) -> list[Tensor]:
        trainer = self._trainer
        return list(trainer.ref_model.parameters()) if trainer.args.sync_ref_model else []


def _text(logged: Any) -> str:
    """Newer releases of TRL keep a chat's messages, where older ones keep its text."""
    if isinstance(logged, str):
        return logged
    return "\n".join(f"{message['role']}: {message.get('content')}" for message in logged)
