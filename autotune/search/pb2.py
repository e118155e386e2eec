"""PB2's choice of new values (Parker-Holder et al., 2020): a Gaussian process over the gain in
each generation, which trusts old generations less, and its upper confidence bound."""

import itertools
import random
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.store.ranges import Range
from autotune.store.run_records import Value
from autotune.store.study_records import Stretch

Array = NDArray[np.float64]

_CANDIDATES = 512
_OPTIMISM = 1.0
_LENGTHS = (0.15, 0.3, 0.6)
_MEMORIES = (0.5, 0.8, 0.95)
"""How much of one generation's lesson still holds in the next."""
_NOISES = (0.05, 0.3)


def choose(
    parameters: Mapping[str, Range],
    history: Sequence[Stretch],
    busy: Sequence[Mapping[str, Value]],
    generation: int,
    draw: random.Random,
) -> dict[str, Value]:
    """`busy` holds what other members will run, which there is no need to explore."""

    def point(values: Mapping[str, Value], time: int) -> list[float]:
        return [*(p.place(values[key]) or 0.0 for key, p in parameters.items()), time]

    seen = np.array([point(stretch.values, stretch.generation) for stretch in history])
    gains = _standardized(history)
    shape = max(
        itertools.product(_LENGTHS, _MEMORIES, _NOISES),
        key=lambda shape: _log_likelihood(_covariance(seen, *shape), gains),
    )
    candidates = np.array(
        [[*(draw.random() for _ in parameters), generation] for _ in range(_CANDIDATES)]
    )
    mean = _kernel(candidates, seen, *shape[:2]) @ np.linalg.solve(_covariance(seen, *shape), gains)
    covered = np.array([*seen, *(point(values, generation) for values in busy)])
    cross = _kernel(candidates, covered, *shape[:2])
    explained = (cross * np.linalg.solve(_covariance(covered, *shape), cross.T).T).sum(axis=1)
    best = candidates[np.argmax(mean + _OPTIMISM * np.sqrt(np.maximum(1 - explained, 0)))]
    return {key: p.at(float(best[i])) for i, (key, p) in enumerate(parameters.items())}


def _standardized(history: Sequence[Stretch]) -> Array:
    """Gains shrink as a run converges, so each is measured against its own generation."""
    gains = np.array([np.nan if s.gain is None else s.gain for s in history])
    generations = np.array([stretch.generation for stretch in history])
    for generation in set(generations):
        own = gains[generations == generation]
        finite = own[np.isfinite(own)]
        if len(finite):
            own = np.nan_to_num((own - finite.mean()) / (finite.std() or 1), nan=-2)
        gains[generations == generation] = np.nan_to_num(own, nan=-2)
    return gains


def _kernel(rows: Array, columns: Array, length: float, memory: float) -> Array:
    gaps = rows[:, None, :] - columns[None, :, :]
    in_space = np.exp(-0.5 * (gaps[..., :-1] ** 2).sum(axis=-1) / length**2)
    return np.asarray(in_space * memory ** np.abs(gaps[..., -1]))


def _covariance(points: Array, length: float, memory: float, noise: float) -> Array:
    return _kernel(points, points, length, memory) + noise * np.eye(len(points))


def _log_likelihood(covariance: Array, values: Array) -> float:
    return float(-values @ np.linalg.solve(covariance, values) - np.linalg.slogdet(covariance)[1])
