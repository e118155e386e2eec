"""A transformer over packed tokens, as functions of a Hugging Face model's own parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.models.packed.dense import Dense
from trainer.models.packed.matmul import Project

Attend = Callable[[Tensor], Tensor]
"""From the queries, keys and values of M tokens, as `Heads` lays them out, to M mixtures."""


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values travel in one tensor of X = A + 2K heads."""

    queries: int
    keys: int
    size: int
    interleaved: bool = False
    """Query, key and value alternate, in place of all queries coming first."""

    def split(self, qkv: Tensor, dim: int) -> tuple[Tensor, ...]:
        if self.interleaved:
            return torch.unflatten(qkv, dim, (self.queries, 3)).unbind(dim + 1)
        return tuple(qkv.split_with_sizes([self.queries, self.keys, self.keys], dim))


@dataclass(frozen=True)
class Rotation:
    """Rotary position embedding, at the positions of the tokens in hand."""

    cos_MXD: Tensor
    sin_MXD: Tensor
    quarter_turn_DD: Tensor

    def __call__(self, qkv_MXD: Tensor) -> Tensor:
        return (qkv_MXD * self.cos_MXD).addcmul_(qkv_MXD @ self.quarter_turn_DD, self.sin_MXD)


class Rotary:
    """What is not rotated has frequency zero: three whole-tensor operations beat ten on slices."""

    def __init__(self, heads: Heads, frequencies: Tensor) -> None:
        half = len(frequencies)
        self._frequencies_XD = frequencies.new_zeros(heads.queries + 2 * heads.keys, heads.size)
        for rotated in heads.split(self._frequencies_XD, 0)[:2]:
            rotated[:, : 2 * half] = frequencies.repeat(2)
        self._quarter_turn_DD = frequencies.new_zeros(heads.size, heads.size)
        self._quarter_turn_DD.diagonal(half)[:half] = 1
        self._quarter_turn_DD.diagonal(-half)[:half] = -1

    def at(self, positions_M: Tensor) -> Rotation:
        angles_MXD = positions_M.view(-1, 1, 1) * self._frequencies_XD
        return Rotation(angles_MXD.cos(), angles_MXD.sin(), self._quarter_turn_DD)


@dataclass(frozen=True)
class TransformerBlock:
    heads: Heads
    attention_norm: Project
    qkv: Project
    out: Project
    mlp_norm: Project
    up: Project
    activation: Project
    down: Project
    gate: Project | None = None
    head_norms: tuple[Project, Project] | None = None
    """Applied to each query and each key."""
    parallel: bool = False
    """The MLP reads the block's input, not what attention made of it."""
    norm_after: bool = False
    """Norms follow the residual sums, as in BERT."""

    def __call__(
        self, x_MH: Tensor, rotation: Rotation | None, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """After attention, only the tokens in `keep` go on."""
        qkv_MXD = self._qkv(x_MH if self.norm_after else self.attention_norm(x_MH))
        mixed = attend(rotation(qkv_MXD) if rotation else qkv_MXD)
        if keep is not None:
            x_MH, mixed = x_MH.index_select(0, keep), mixed.index_select(0, keep)
        attended_MH = x_MH + self.out(mixed)
        if self.norm_after:
            attended_MH = self.attention_norm(attended_MH)
            return self.mlp_norm(attended_MH + self._mlp(attended_MH))
        return attended_MH + self._mlp(self.mlp_norm(x_MH if self.parallel else attended_MH))

    def _qkv(self, x_MH: Tensor) -> Tensor:
        qkv_MXD = self.qkv(x_MH).view(x_MH.shape[0], -1, self.heads.size)
        if not self.head_norms:
            return qkv_MXD
        q, k, v = self.heads.split(qkv_MXD.float(), 1)
        return torch.cat([self.head_norms[0](q), self.head_norms[1](k), v], 1)

    def _mlp(self, x_MH: Tensor) -> Tensor:
        if self.gate:
            return self.down(self.activation(self.gate(x_MH)) * self.up(x_MH))
        return self.down(self.activation(self.up(x_MH)))

    def with_gate_joined(self) -> "TransformerBlock":
        if not (isinstance(self.gate, Dense) and isinstance(self.up, Dense)):
            return self

        def gated(both: Tensor) -> Tensor:
            gate, up = both.chunk(2, 1)
            return self.activation(gate) * up

        return replace(self, gate=None, up=self.gate.beside(self.up), activation=gated)

    def fixed(self, fix: Callable[[Dense], Project]) -> "TransformerBlock":
        layers = {name: part for name, part in vars(self).items() if isinstance(part, Dense)}
        return replace(self, **{name: fix(part) for name, part in layers.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Trunk:
    """The residual stream is float32, whatever the precision of the products."""

    embed: Callable[[Tensor, Tensor], Tensor]
    """From tokens and their positions."""
    blocks: tuple[TransformerBlock, ...]
    final_norm: Project
    rotary: Rotary | None = None
    checkpointed: bool = False
    compiled: bool = False

    @property
    def heads(self) -> Heads:
        return self.blocks[0].heads

    def __call__(
        self,
        tokens_M: Tensor,
        positions_M: Tensor,
        attention: Attend | Sequence[Attend],
        keep: Tensor | None = None,
    ) -> Tensor:
        """Final hidden states of the tokens in `keep`. `attention` may differ by layer."""
        x_MH = self.embed(tokens_M, positions_M).float()
        rotation = self.rotary.at(positions_M) if self.rotary else None
        learning = torch.is_grad_enabled()
        run = _compiled_block() if self.compiled and learning else TransformerBlock.__call__
        for layer, block in enumerate(self.blocks):
            last = layer == len(self.blocks) - 1
            attend = attention if callable(attention) else attention[layer]
            inputs = block, x_MH, rotation, attend, keep if last else None
            if self.checkpointed and learning:
                x_MH = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x_MH = run(*inputs)
        return self.final_norm(x_MH)

    @cached_property
    def with_gates_joined(self) -> "Trunk":
        """One product fewer in each layer, for a decoder that copies the weights anyway."""
        return replace(self, blocks=tuple(block.with_gate_joined() for block in self.blocks))

    def fixed(self, fix: Callable[[Dense], Project]) -> "Trunk":
        """A copy for decoding, with each linear layer replaced by what `fix` makes of it."""
        return replace(self, blocks=tuple(block.fixed(fix) for block in self.blocks))


@cache
def _compiled_block() -> Callable[..., Tensor]:
    """Compiling one block, for any number of tokens, serves all layers and all steps."""
    return torch.compile(TransformerBlock.__call__, dynamic=True)
