"""Rows of unequal length as one run of tokens, with no padding and each shared prompt once.

Planned on the host with NumPy, whose small operations cost a tenth of PyTorch's. Shapes: G
distinct prompts, P their tokens, C the response tokens that are fed back (all but each row's last).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.models.packed.attention import Lanes, PackedAttention, additive
from trainer.models.packed.trunk import Heads
from trainer.sequences import Sequences, Tokens

Ints = NDArray[np.int64]

# A CPU pays for every lane, so short responses to one prompt share a lane of about this length.
_SHARED_SLOTS = 32
# Beyond this length, attending within a prompt once is worth a second call.
_LONG_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class Packed:
    tokens_M: Tensor
    positions_M: Tensor
    attention: PackedAttention
    wanted: Tensor
    """The tokens whose final state is needed."""


@dataclass(frozen=True)
class Runs:
    """Consecutive runs of items, as the run and the place in it of each item."""

    lengths: Ints
    starts: Ints
    run: Ints
    place: Ints

    @classmethod
    def of(cls, lengths: Sequence[int] | Ints) -> "Runs":
        sizes = np.asarray(lengths, dtype=np.int64)
        starts = sizes.cumsum() - sizes
        run = np.repeat(np.arange(len(sizes)), sizes)
        return cls(sizes, starts, run, np.arange(len(run)) - starts[run])

    def padded(self) -> Ints:
        """A row of item numbers for each run, with zeros after its end."""
        places = np.arange(self.lengths.max())
        return np.where(places < self.lengths[:, None], self.starts[:, None] + places, 0)


def distinct_prompts(prompts: Sequence[Tokens]) -> tuple[list[Tokens], Runs]:
    """Neighbouring equal prompts as one, and the rows of each."""
    starts = [row for row in range(len(prompts)) if not row or prompts[row] != prompts[row - 1]]
    return [prompts[row] for row in starts], Runs.of(np.diff([*starts, len(prompts)]))


def pack_texts(
    texts: Sequence[Tokens], heads: Heads, device: torch.device, *, causal: bool = True
) -> Packed:
    """Wants the token that has seen the whole text: the last, or an encoder's first."""
    runs = Runs.of([len(text) for text in texts])
    slots = runs.padded()
    mask = None
    if not causal:
        real = np.arange(slots.shape[1]) < runs.lengths[:, None]
        mask = additive(_send(real[:, None, None], device))
    results = _send(runs.run * slots.shape[1] + runs.place, device)
    return Packed(
        _send(np.fromiter(chain.from_iterable(texts), np.int64), device),
        _send(runs.place, device),
        PackedAttention(heads, (Lanes(_send(slots, device), mask),), results),
        _send(runs.starts + runs.lengths - 1 if causal else runs.starts, device),
    )


def pack_responses(
    sequences: Sequences, heads: Heads, device: torch.device
) -> tuple[Packed, Tensor]:
    """Also gives, for each response token, which of the wanted tokens predicts it."""
    texts, groups = distinct_prompts(sequences.prompts)
    mask_BT, responses_BT = sequences.mask_BT.cpu().numpy(), sequences.responses_BT.cpu().numpy()
    prompts, fed = Runs.of([len(text) for text in texts]), Runs.of(mask_BT.sum(1) - 1)
    prompt_tokens = np.fromiter(chain.from_iterable(texts), np.int64)
    tokens = np.concatenate([prompt_tokens, responses_BT[fed.run, fed.place]])
    positions = np.concatenate([prompts.place, prompts.lengths[groups.run[fed.run]] + fed.place])
    wanted = [prompts.starts + prompts.lengths - 1, np.arange(len(prompt_tokens), len(tokens))]
    row, place = mask_BT.nonzero()
    predictors_N = np.where(place == 0, groups.run[row], len(texts) + fed.starts[row] + place - 1)
    packed = Packed(
        _send(tokens, device),
        _send(positions, device),
        _plan_attention(groups, prompts, fed, heads, device),
        _send(np.concatenate(wanted), device),
    )
    return packed, _send(predictors_N, device)


def _plan_attention(
    groups: Runs, prompts: Runs, fed: Runs, heads: Heads, device: torch.device
) -> PackedAttention:
    """A lane is a prompt followed by one or more of its responses, which cannot see each other."""
    longest_prompt, longest_fed = int(prompts.lengths.max()), int(fed.lengths.max())
    shares = device.type == "cpu" and len(groups.lengths) < len(groups.run)
    rows_per_lane = max(1, _SHARED_SLOTS // max(longest_fed, 1)) if shares else 1
    apart = shares and longest_fed > 0 and longest_prompt > _LONG_PROMPT_TOKENS

    opens_lane_B = groups.place % rows_per_lane == 0
    group_R = groups.run[opens_lane_B]
    lane_C = (opens_lane_B.cumsum() - 1)[fed.run]
    in_lane_C = np.arange(len(lane_C)) - fed.starts[opens_lane_B][lane_C]
    slot_C = in_lane_C + (longest_prompt if apart else prompts.lengths[group_R][lane_C])
    width = max(longest_prompt, int(slot_C.max(initial=0)) + 1)

    prompt_slots = prompts.padded()
    tokens_RS = np.zeros((len(group_R), width), dtype=np.int64)
    tokens_RS[:, :longest_prompt] = prompt_slots[group_R]
    tokens_RS[lane_C, slot_C] = len(prompts.run) + np.arange(len(lane_C))
    silent = longest_prompt if apart else 0
    mask = None
    if apart or rows_per_lane > 1:
        in_prompt_RS = np.arange(width) < prompts.lengths[group_R][:, None]
        row_RS = np.full(tokens_RS.shape, -1)
        row_RS[lane_C, slot_C] = fed.run
        related_RQS = in_prompt_RS[:, None] | (row_RS[:, silent:, None] == row_RS[:, None])
        allowed_RQS = related_RQS & np.tri(width, dtype=bool)[silent:]
        mask = additive(_send(allowed_RQS[:, None], device))

    calls: tuple[Lanes, ...] = (Lanes(_send(tokens_RS, device), mask, silent),)
    if apart:
        calls += (Lanes(_send(prompt_slots, device)),)
        prompt_starts_G = len(group_R) * (width - silent) + np.arange(0, prompt_slots.size, silent)
    else:
        prompt_starts_G = np.searchsorted(group_R, np.arange(len(groups.lengths))) * width
    results = [
        prompt_starts_G[prompts.run] + prompts.place,
        lane_C * (width - silent) + slot_C - silent,
    ]
    return PackedAttention(heads, calls, _send(np.concatenate(results), device))


def _send(array: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)
