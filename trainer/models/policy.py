"""The model being trained, with its frozen reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trainer.episodes.episode import Turn
from trainer.errors import InputError
from trainer.models.adapter import with_adapter
from trainer.models.backbone import Backbone
from trainer.models.batches import micro_batches, token_budget
from trainer.models.config import ModelConfig
from trainer.models.evidence import Evidence, checksum
from trainer.models.head import Head
from trainer.models.loading import (
    load_config,
    load_frozen,
    load_to_train,
    read_model,
    save_model,
    text_name,
)
from trainer.models.lora import add_adapters, load_adapter, save_adapter, saved_name
from trainer.models.packed.agreement import once
from trainer.models.placement import CPU, DevicePlacement, place
from trainer.rollout.request import Request
from trainer.rollout.sampler import Sampler
from trainer.sequences import Sequences


class Policy:
    """Change its weights in place only. Results are on `device`; inputs may be anywhere."""

    def __init__(
        self,
        config: ModelConfig,
        path: str,
        *,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        sharded: bool = False,
        frozen: bool = False,
    ) -> None:
        """`sharded` is for FSDP2: the plain path, over private weights left on the host.

        A `frozen` policy is its own reference, and can only be sampled from.
        """
        config = config.model_copy(update={"reference": "start"}) if frozen else config
        self._config = config = with_adapter(config)
        self._path = path
        placement = place(config, load_config(path))
        self.device = placement.device
        self.max_tokens = token_budget(config, placement)
        """The micro-batch. It may be lowered at any time, as after a failed allocation."""
        self._saved: Any
        start = _reference(config, path, placement, sharded)
        model, self._saved = (
            (start, None) if frozen else _build(config, path, placement, seed, sharded)
        )
        self.backbone = Backbone(model, config, placement, sharded)
        self.reference = self.backbone if frozen else Backbone(start, config, placement, sharded)
        """With LoRA it shares the policy's base weights."""
        base = (weight for name, weight in start.named_parameters() if ".lora_" not in name)
        self.base_checksum: int = vars(start).get("base_checksum") or checksum(base)
        fast = config.fast_path and not sharded
        self.head = Head(self.backbone, fast)
        self._reference_head = Head(self.reference, fast)
        own = model.generation_config.eos_token_id
        stops = [*stop_tokens, *(own if isinstance(own, list) else [own])]
        self.stop_tokens = tuple(sorted({token for token in stops if token is not None}))
        self.sampler = Sampler(self.backbone, self.head, self.stop_tokens)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The weights that learn."""
        return {name: p for name, p in self.backbone.named_parameters() if p.requires_grad}

    def sample(self, request: Request) -> list[Turn]:
        """Each token is the quantile at its uniform number, so batching cannot change the text."""
        self._check_length(max(map(len, request.prompts), default=0), request.uniforms_BT.shape[1])
        return self.sampler.sample(request, self.max_tokens)

    def hidden(self, sequences: Sequences, reference: bool = False) -> Tensor:
        """The states that predict each response token, in the mask's order, in one pass."""
        hidden_NH: Tensor = (self.reference if reference else self.backbone)(sequences)
        return hidden_NH

    @torch.no_grad()
    def logprobs(self, sequences: Sequences, temperature: float, reference: bool = False) -> Tensor:
        """Of each response token, with zeros on padding."""
        head = self._reference_head if reference else self.head
        logprobs_BT = torch.zeros(sequences.mask_BT.shape, device=self.device)
        for rows in micro_batches(sequences, self.max_tokens):
            part = sequences.select(rows)
            targets_N = part.responses_BT[part.mask_BT]
            logprobs_N = head.logprobs(self.hidden(part, reference), targets_N, temperature)
            logprobs_BT[rows.start : rows.stop].masked_scatter_(
                part.mask_BT.to(self.device), logprobs_N
            )
        return logprobs_BT

    @torch.no_grad()
    def exact_kl(self, sequences: Sequences, temperature: float) -> Tensor:
        """Reference KL at each response token, in the mask's order, whatever was drawn there."""
        parts = []
        for rows in micro_batches(sequences, self.max_tokens):
            own_NH, frozen_NH = (self.hidden(sequences.select(rows), ref) for ref in (False, True))
            parts.append(self.head.kl_from(self._reference_head, own_NH, frozen_NH, temperature))
        return torch.cat(parts)

    def save(self, folder: Path, state: Mapping[str, Tensor] | None = None) -> None:
        """Write the model, or its adapter: as it is, or with `state` for `named_parameters`."""
        saved = self._saved
        if state is not None:
            model, saved = _build(self._config, self._path, CPU, seed=0, sharded=False)
            with torch.no_grad():
                for name, weight in model.named_parameters(prefix="model"):
                    if weight.requires_grad:
                        weight.copy_(state[name])
        self._write(saved, folder)
        Evidence.of(saved, self.base_checksum, self._config.quantization).write(folder)

    def rehearse_saving(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """All of a save but the bulk of the weights, so that no run trains only to fail at that."""

        def rehearse() -> None:
            with TemporaryDirectory() as folder:
                self._write(self._saved, Path(folder), state_dict={})
                tokenizer.save_pretrained(folder)

        try:
            once(f"save {self._config.lora_rank}", self.backbone.model, CPU, rehearse)
        except Exception as error:
            raise InputError(f"{self._path} could be trained, but not saved: {error}") from error

    def _write(self, saved: Any, folder: Path, **options: Any) -> None:
        saved.generation_config.eos_token_id = list(self.stop_tokens) or None
        if self._config.lora_rank:
            save_adapter(saved, folder)
        else:
            save_model(saved, folder, **options)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """What `save` wrote, on the host, under the names of `named_parameters`."""
        wanted = self.named_parameters()
        if not self._config.lora_rank:
            model = read_model(str(folder), "causal")
            found: dict[str, Tensor] = {
                saved_name(name): weight for name, weight in model.named_parameters("model")
            }
        elif (file := folder / "adapter_model.safetensors").is_file():
            found = load_file(file)
        else:
            raise InputError(f"{folder} holds no LoRA adapter, but model.lora_rank is set.")
        found = {text_name(name): weight for name, weight in found.items()}
        saved: dict[str, Any] = {name: found.get(text_name(saved_name(name))) for name in wanted}
        for name, weight in wanted.items():
            if saved.get(name) is None or saved[name].shape != weight.shape:
                raise InputError(
                    f"{folder} has no `{name}` of shape {tuple(weight.shape)}: it was written with "
                    "another model, LoRA rank or target modules."
                )
        return {name: torch.atleast_1d(saved[name].detach()) for name in wanted}

    def _check_length(self, prompt_tokens: int, response_tokens: int) -> None:
        """Rotary positions go on past the trained length; a table of learned ones does not."""
        config = self.backbone.model.config
        limit = getattr(config, "max_position_embeddings", 0)
        learned = limit and not getattr(config, "rope_parameters", None)
        if learned and prompt_tokens + response_tokens - 1 > limit:
            raise InputError(
                f"{self._path} has {limit} positions, too few for a prompt of {prompt_tokens} "
                f"tokens and a response of {response_tokens}. Lower rollout.max_response_tokens "
                "or data.max_prompt_tokens."
            )


def _build(
    config: ModelConfig, path: str, placement: DevicePlacement, seed: int, sharded: bool
) -> tuple[PreTrainedModel, Any]:
    """The model to train, and the object that saves it."""
    model = load_to_train(path, "causal", placement, adapters=config.lora_rank > 0, sharded=sharded)
    if config.adapter:
        return model, load_adapter(model, config.adapter)
    return model, add_adapters(model, config, seed) if config.lora_rank else model


def _reference(
    config: ModelConfig, path: str, placement: DevicePlacement, sharded: bool
) -> PreTrainedModel:
    adapter = config.adapter if config.reference == "start" else None
    if sharded:
        model = read_model(path, "causal", placement.dtype)
    elif adapter:
        model = load_to_train(path, "causal", placement, adapters=True, sharded=False)
    else:
        return load_frozen(path, "causal", placement)
    if adapter:
        load_adapter(model, adapter)
        for weight in model.parameters():
            if weight.requires_grad:  # peft makes adapters float32, and FSDP2 wants one type.
                weight.data = weight.data.to(placement.dtype)
    return model.requires_grad_(False)
