"""Keeps a bounded sample of a run's training responses in `rollouts.jsonl`."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, Rollout
from trainer.interface import TrainingResponse

MOST_STEPS = 256
_SPREAD, _NEAR_INCIDENTS, _NEWEST = 96, 64, 32
"""Steps that a thinning keeps of each kind. An alarm's onset may be among the newest."""
_GAPS = (0, -1, 1, -2, 2, -3, 3)
_PICKS, _PICKS_AT_INCIDENTS = 4, 12
_MOST_CHARACTERS = 4000


class RolloutLog:
    """Every step is written, and the file is thinned whenever it holds `MOST_STEPS` of them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._steps: int | None = None
        self._troubles: set[int] = set()

    def mark(self, incident: Incident) -> None:
        if incident.severity != "note":
            self._troubles.update((incident.step, incident.onset_step or incident.step))

    def record(self, step: int, responses: Sequence[TrainingResponse]) -> None:
        if not responses:
            return
        if self._steps is None:
            for incident in self._folder.read_incidents():
                self.mark(incident)
        if self._steps is None or self._steps >= MOST_STEPS:
            self._steps = self._thin()
        count = _PICKS_AT_INCIDENTS if step in self._troubles else _PICKS
        self._folder.append_rollouts(_picked(step, responses, count))
        self._steps += 1

    def _thin(self) -> int:
        rollouts = self._folder.read_rollouts()
        steps = sorted({rollout.step for rollout in rollouts})
        if len(steps) < MOST_STEPS:
            return len(steps)
        # The first step in each stretch. Their length doubles, so no thinning lacks one.
        stretch = 2 ** math.ceil(math.log2(steps[-1] / _SPREAD))
        kept = {*{step // stretch: step for step in reversed(steps)}.values(), *steps[-_NEWEST:]}
        older = {*steps[:-_NEWEST]}
        near = (trouble + gap for gap in _GAPS for trouble in sorted(self._troubles))
        kept |= {*[step for step in dict.fromkeys(near) if step in older][:_NEAR_INCIDENTS]}
        if scored := [(r.reward, r.step) for r in rollouts if r.reward is not None]:
            kept |= {min(scored)[1], max(scored)[1]}
        self._folder.write_rollouts(rollout for rollout in rollouts if rollout.step in kept)
        return len(kept)


def _picked(step: int, responses: Sequence[TrainingResponse], count: int) -> list[Rollout]:
    """Evenly by rank, from the best to the worst. One that could not be scored ranks last."""
    ranked = sorted(responses, key=lambda one: math.inf if one.reward is None else -one.reward)
    last = len(ranked) - 1
    picks: dict[int, Literal["best", "worst", "typical"]] = {last: "worst", 0: "best"}
    return [
        Rollout(
            step=step,
            prompt=_shortened(ranked[rank].prompt),
            response=_shortened(ranked[rank].response),
            reward=ranked[rank].reward,
            components=dict(ranked[rank].components),
            advantage=ranked[rank].advantage,
            truncated=ranked[rank].truncated,
            pick=picks.get(rank, "typical"),
            messages=[_short_turn(one) for one in ranked[rank].messages or ()] or None,
        )
        for rank in sorted({round(n * last / (count - 1)) for n in range(count)})
    ]


def _short_turn(message: Mapping[str, object]) -> dict[str, object]:
    return {**message, "content": _shortened(str(message["content"] or ""))}


def _shortened(text: str) -> str:
    """An answer stands at the end, so the middle goes."""
    half, over = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    return text if over <= 0 else f"{text[:half]}[… {over:,} characters …]{text[-half:]}"
