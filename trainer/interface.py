"""What a trainer offers to the code that drives it, alike for one process and for many."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Literal, Protocol, TypeVar

from trainer.knobs import Knobs
from trainer.signals import Signals

BatchT = TypeVar("BatchT")
SnapshotT = TypeVar("SnapshotT")
Split = Literal["val", "test"]
Script = Sequence[Sequence[int]]
"""The tokens of each of a model's turns."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One response, as text for people to read."""

    prompt: str
    response: str
    reward: float | None


@dataclass(frozen=True, slots=True)
class TrainingResponse:
    """One response of a training batch, with what it earned."""

    prompt: str
    response: str
    reward: float | None
    """Raw; `None` where the reward failed."""
    components: Mapping[str, float]
    advantage: float | None
    """The mean over its tokens; `None` unless it has been learned from."""
    group: int
    """The same for the responses to one prompt."""
    truncated: bool
    messages: Sequence[Mapping[str, object]] | None = None
    """The whole episode, in a run with tools or an environment."""


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The policy on held-out prompts.

    Per-prompt figures are the means of each prompt's responses, and keep their order, for pairing.
    """

    score: float
    score_error: float
    rewards: tuple[float, ...]
    lengths: tuple[float, ...]
    finite: bool
    kl: float
    entropy: float
    repetition: float
    diversity: float
    perplexity: float | None
    monitor_rewards: tuple[float, ...] | None
    samples: tuple[Sample, ...]
    responses: tuple[str, ...] = ()
    """One to each validation prompt."""
    prompts: tuple[str, ...] = ()
    unscored: float = 0.0
    """The share of responses with no reward. They are NaN in `rewards`, and lowest in `score`."""
    general_perplexity: float | None = None
    distinct_answers: int = 0
    """How many different ground truths the prompts have."""
    swapped_rewards: tuple[float, ...] | None = None
    """What each prompt gives another prompt's response, where the caller has asked `rescore`."""
    named: Mapping[str, float] = field(default_factory=dict)
    """`score/SET`, `val_reward/COMPONENT` and `pass@K`, each with a standard error, `error/...`."""
    response_rewards: tuple[float, ...] = ()
    """Where each prompt has several responses, the reward of every one, prompt after prompt."""
    played: bool = False
    """Whether the responses are episodes, which their text alone cannot score again."""
    scripts: Mapping[int, Script] = field(default_factory=dict)
    """A few episodes in which nothing failed, under the numbers of their validation prompts."""

    @property
    def all_rewards(self) -> tuple[float, ...]:
        return self.response_rewards or self.rewards

    @property
    def prompt_scores(self) -> list[float]:
        """What each prompt adds to `score`. `rewards` leaves unscored responses out instead."""
        return self.scores_above(lowest_reward(self.all_rewards))

    def scores_above(self, floor: float) -> list[float]:
        """Each prompt's score, if an unscored response counts as `floor`."""
        each, n = [r if math.isfinite(r) else floor for r in self.all_rewards], self._per_prompt
        return [fmean(each[at : at + n]) for at in range(0, len(each), n)]

    @property
    def first_rewards(self) -> tuple[float, ...]:
        """Of each prompt's first response, which is the one in `responses`."""
        return self.response_rewards[:: self._per_prompt] or self.rewards

    @property
    def _per_prompt(self) -> int:
        return len(self.response_rewards) // len(self.rewards) if self.response_rewards else 1


def lowest_reward(rewards: Sequence[float]) -> float:
    """What a score counts an unscored response as: a penalty as large as any reward, at least 1.

    A reward that fails on every bad response never shows what those would have got.
    """
    return -max([1.0, *map(abs, filter(math.isfinite, rewards))])


def filled(rewards: Sequence[float]) -> list[float]:
    floor = lowest_reward(rewards)
    return [value if math.isfinite(value) else floor for value in rewards]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the trainer coped with, and that its user should hear about."""

    rule: Literal["invalid_reward", "out_of_memory", "approximate_weights", "engine", "slow_path"]
    message: str


class Learner(Protocol[BatchT, SnapshotT]):
    """A trainer. Its batches and snapshots are opaque to the caller."""

    @property
    def total_steps(self) -> int:
        """The length of the run, with `epochs` turned into steps."""

    @property
    def policy_step(self) -> int: ...

    @property
    def knobs(self) -> Knobs: ...

    @property
    def snapshot_bytes(self) -> int:
        """The size of one snapshot, known without taking it."""

    def set_knobs(self, knobs: Knobs) -> None: ...

    def collect(self) -> BatchT:
        """Sample and score the next batch. It may be dropped without an update."""

    def inspect(self, batch: BatchT) -> Signals:
        """The signals that are known before any update: rewards, KL, entropy and text."""

    def update(
        self, batch: BatchT, *, measure_kl: bool = False, stop_kl: float | None = None
    ) -> Signals:
        """Learn from `batch`, which stays valid for another try after `restore`.

        `measure_kl` fills in `update_kl` and changes nothing else. Once update KL passes
        `stop_kl`, the remaining mini-batches are skipped.
        """

    def responses(self, batch: BatchT) -> tuple[TrainingResponse, ...]:
        """The batch as text. The advantages are there from its `update` until the next one."""

    def evaluate(self, split: Split) -> Evaluation:
        """Score held-out prompts with fixed random numbers. Training is not disturbed."""

    def rescore(self, responses: Mapping[int, str]) -> tuple[float, ...]:
        """Today's reward of these responses to the validation prompts with those numbers.

        Episodes cannot be scored again, and give nothing, here and in `rescore_extremes`.
        """

    def replay(self, scripts: Mapping[int, Script]) -> float:
        """Play these validation episodes again. Gives the share in which something now fails."""

    def rescore_extremes(self, batch: BatchT) -> tuple[float, ...]:
        """Score the batch's worst and best responses a second time."""

    def general_perplexity(self) -> float | None:
        """On a fixed page of English; None if the starting model knew none."""

    def forget_start(self) -> None:
        """Drop the starting model's evaluations, which runs share, as the reward has changed."""

    def snapshot(self, *, weights_only: bool = False) -> SnapshotT:
        """Copy trainable weights, optimizers, controllers, knobs and `policy_step` to the host.

        Without the optimizers it is a third of the size. Restoring it leaves them as they are, and
        a step of one update that is tried again is still the same update, resized.
        """

    def restore(self, snapshot: SnapshotT) -> None:
        """Return to a snapshot. The place in the data and the sampling numbers move on."""

    def save(self, folder: Path, snapshot: SnapshotT | None = None) -> None:
        """Write all that `load` needs to go on exactly; or, if given, write a snapshot."""

    def load(self, folder: Path) -> None: ...

    def load_snapshot(self, folder: Path) -> SnapshotT:
        """Read a snapshot that `save` wrote, leaving the trainer as it is."""

    def take_notices(self) -> list[Notice]:
        """The notices since the last call."""

    def reference_intact(self) -> bool:
        """Whether the frozen reference still has the weights that it started with."""

    def save_model(self, folder: Path) -> None:
        """Write the policy (its adapter, with LoRA) and tokenizer for `from_pretrained`."""

    def load_model(self, folder: Path, policy_step: int = 0) -> None:
        """Give the policy the weights that `save_model` wrote, and go on from `policy_step`."""

    def close(self) -> None: ...
