"""A causal model's body: from tokens to final hidden states, by the packed or the plain path."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trainer.errors import InputError
from trainer.models.batches import left_padded
from trainer.models.config import ModelConfig
from trainer.models.longrope import by_own_length
from trainer.models.packed.agreement import agrees, once, probe_tokens, trusted
from trainer.models.packed.families import describe
from trainer.models.packed.packing import pack_responses
from trainer.models.packed.trunk import Trunk
from trainer.models.placement import DevicePlacement
from trainer.models.shape import ModelShape
from trainer.sequences import Sequences


class Backbone(nn.Module):
    """The root that FSDP2 wraps. Only the plain path calls the layers, as FSDP2 needs."""

    def __init__(
        self, model: PreTrainedModel, config: ModelConfig, placement: DevicePlacement, sharded: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.placement = placement
        self.shape = ModelShape.of(model.config.to_dict())
        self.has_fast_path = config.fast_path and describe(self.decoder) is not None
        self._sharded = sharded
        # transformers renamed the argument within the versions that we support.
        names = inspect.signature(type(self.decoder).forward).parameters
        self._cache_name = min(names.keys() & {"cache", "cache_params"}, default="past_key_values")
        self.trunk = self._checked_trunk() if self.has_fast_path and not sharded else None
        if not self.trunk and (flaw := once("plain", model, placement, self._plain_flaw)):
            raise InputError(f"{model.name_or_path} ({model.config.model_type}) is {flaw}.")
        # A frozen model may be shared with others, and neither setting would help it.
        if any(weight.requires_grad for weight in model.parameters()):
            for name, module in model.named_modules():
                if name.endswith(".experts") and placement.dtype != torch.float32:
                    module.register_forward_pre_hook(_round_experts)
                    module.register_forward_hook(_unround_experts, always_call=True)
            if config.gradient_checkpointing:
                self.enable_gradient_checkpointing()
            if config.compile:
                self._compile()

    @property
    def decoder(self) -> nn.Module:
        decoder: nn.Module = self.model.get_decoder()
        return decoder

    @property
    def layers(self) -> list[nn.Module]:
        """The transformer blocks."""
        stacks = [stack for stack in self.decoder.modules() if isinstance(stack, nn.ModuleList)]
        return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))

    def forward(self, sequences: Sequences) -> Tensor:
        """The float32 states that predict each response token, in the mask's order."""
        if sequences.observations:
            whole, chosen_N = sequences.interleaved()
            places = chosen_N.nonzero()[:, 0].to(self.placement.device)
            return self.forward(whole).index_select(0, places)
        if self.trunk:
            return self._packed_hidden(self.trunk, sequences)
        return self._plain_hidden(sequences)

    def decoding_trunk(self) -> Trunk | None:
        """A sharded model is sampled whole, and can then take the fast path too."""
        return self._checked_trunk() if self.has_fast_path and self._sharded else self.trunk

    def run_decoder(
        self, tokens_BL: Tensor, mask_BL: Tensor, cache: object = None, *, use_cache: bool = False
    ) -> tuple[Tensor, object]:
        """`mask_BL` also covers what `cache` holds. Gives hidden states and the grown cache."""

        def run(new_BL: Tensor, mask_BL: Tensor, at_BL: Tensor, cache: Any) -> tuple[Tensor, Any]:
            with self.placement.autocast():
                output = self.decoder(
                    input_ids=new_BL,
                    attention_mask=mask_BL.long(),
                    position_ids=at_BL[:, -new_BL.shape[1] :],
                    use_cache=use_cache,
                    **{self._cache_name: cache},
                )
            return output[0].float(), getattr(output, self._cache_name, None)

        inputs = tokens_BL, mask_BL, (mask_BL.cumsum(1) - 1).clamp(min=0), cache
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return by_own_length(run, rope["original_max_position_embeddings"], *inputs)
        return run(*inputs)

    def enable_gradient_checkpointing(self) -> None:
        if self.trunk:
            self.trunk = replace(self.trunk, checkpointed=True)
            return
        # transformers' own switch acts in training mode only, which would bring dropout back.
        for layer in self.layers:
            own = partial(type(layer).forward, layer)
            layer.forward = partial(
                _if_learning, partial(checkpoint, own, use_reentrant=False), own
            )

    def _compile(self) -> None:
        if self.trunk:
            self.trunk = replace(self.trunk, compiled=True)
            return
        # Decoding stays eager: its growing cache would be compiled again and again.
        for layer in self.layers:
            compiled = torch.compile(layer.forward, dynamic=True)
            layer.forward = partial(_if_learning, compiled, layer.forward)

    def _packed_hidden(self, trunk: Trunk, sequences: Sequences) -> Tensor:
        packed, predictors_N = pack_responses(sequences, trunk.heads, self.placement.device)
        with self.placement.autocast():
            wanted = trunk(packed.tokens_M, packed.positions_M, packed.attention, packed.wanted)
        return wanted.index_select(0, predictors_N)

    def _plain_hidden(self, sequences: Sequences) -> Tensor:
        """Through the model's own forward pass, on padded rows."""
        device, width = self.placement.device, int(sequences.mask_BT.sum(1).max())
        prompts_BL, prompt_mask_BL = left_padded(sequences.prompts, device)
        mask_BT = sequences.mask_BT[:, :width].to(device)
        # A response's last token predicts nothing.
        tokens_BL = torch.cat([prompts_BL, sequences.responses_BT[:, : width - 1].to(device)], 1)
        mask_BL = torch.cat([prompt_mask_BL, mask_BT[:, 1:]], 1)
        return self.run_decoder(tokens_BL * mask_BL, mask_BL)[0][:, -width:][mask_BT]

    def _plain_flaw(self) -> str | None:
        """Encoders load as causal models, and recurrent models may ignore the mask."""
        device = next(self.model.parameters()).device
        tokens = probe_tokens(self.model)
        tokens_BL, mask_BL = left_padded([tokens[:3], tokens[3:]], device)
        alone_LH = self.run_decoder(tokens_BL[:1, 2:], mask_BL[:1, 2:])[0][0]
        first_1H = self.run_decoder(tokens_BL[:1, 2:3], mask_BL[:1, 2:3])[0][0]
        if not alone_LH.isfinite().all():
            return "damaged: its output is not finite"
        if not agrees(first_1H[0], alone_LH[0], self.placement):
            return "not a causal language model: a token sees later ones"
        _, cache = self.run_decoder(tokens_BL[:, :-1], mask_BL[:, :-1], use_cache=True)
        if cache is not None:
            next_B1H, _ = self.run_decoder(tokens_BL[:, -1:], mask_BL, cache, use_cache=True)
            if agrees(next_B1H[0], alone_LH[-1:], self.placement):
                return None
        return "not supported: padding or its cache changes what it computes"

    def _checked_trunk(self) -> Trunk | None:
        def both(trunk: Trunk) -> tuple[Tensor, Tensor]:
            tokens = probe_tokens(self.model)
            responses_BT = torch.tensor([tokens[5:], tokens[:3], tokens[3:6]])
            mask_BT = torch.arange(3) < torch.tensor([[3], [2], [3]])
            probe = Sequences((tokens[:4], tokens[:4], tokens[6:]), responses_BT, mask_BT)
            return self._packed_hidden(trunk, probe), self._plain_hidden(probe)

        return trusted(describe(self.decoder), self.model, self.placement, both)


def _round_experts(experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Autocast does not cover their grouped product, whose fast kernel takes only bfloat16."""
    if torch.is_autocast_enabled(inputs[0].device.type):
        vars(experts).update({n: w.bfloat16() for n, w in experts.named_parameters(recurse=False)})


def _unround_experts(experts: nn.Module, *_: object) -> None:
    for name, _weight in experts.named_parameters(recurse=False):
        vars(experts).pop(name, None)


def _if_learning(then: Callable[..., Any], own: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    return (then if torch.is_grad_enabled() else own)(*args, **kw)
