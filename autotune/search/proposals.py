"""Chooses the next trial's values.

A proposal depends only on the seed and on the trials so far, so a resumed sweep needs no sampler
state and never repeats its first sample.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from autotune.config.search_settings import SearchSettings
from autotune.config.search_space import SearchSpace
from autotune.judge.ranking import ranked
from autotune.search.surrogate import Surrogate
from autotune.store.run_records import Value
from autotune.store.study_records import TrialRecord
from trainer.errors import InputError

Params = dict[str, Value]

MAX_GRID = 100_000
_MOST_FOR_GP = 50
_MODEL_TRIES = 5
_SPREAD_TRIES = 2000


class Proposer:
    def __init__(self, space: SearchSpace, earlier: Sequence[TrialRecord] = ()) -> None:
        """`earlier` holds the ended trials of another study, to start from."""
        self._space = space
        self._earlier = earlier
        self._seed = space.base.seed

    def propose(self, trials: Sequence[TrialRecord], planned: int) -> Params | None:
        """Values that can run, new where possible. `None` once a grid is used up.

        `planned` is the number of sampled trials that the study can afford in all.
        """
        sampled = [trial for trial in trials if trial.baseline is None]
        tried = [trial.params for trial in sampled]
        if self._space.settings.sampler == "grid":
            return next((p for p in grid(self._space) if p not in tried and self._runs(p)), None)
        repeat = None
        for params in self._candidates(sampled, planned):
            if params in tried:
                repeat = repeat or params
            elif self._runs(params):
                return params
        if repeat is None:
            raise InputError(
                f"{self._space.path}: none of {_SPREAD_TRIES} combinations from this space can "
                "run; narrow its ranges"
            )
        return repeat

    def _candidates(self, sampled: Sequence[TrialRecord], planned: int) -> Iterator[Params]:
        settings = self._space.settings
        if all(trial.chosen for trial in sampled) and (leaders := ranked(self._earlier)):
            yield self._carried_over(leaders[0].params)
        ended = sum(trial.state != "running" for trial in sampled)
        informed = len(self._earlier) >= 3 or (len(sampled) >= _startup(planned) and ended >= 2)
        sampler = sampler_for(settings, planned)
        if sampler in ("tpe", "gp") and informed:
            surrogate = Surrogate(sampler, self._space, sampled, self._earlier)
            for _ in range(_MODEL_TRIES):
                yield surrogate.ask()
                surrogate.reject()
        points = self._random(len(sampled)) if sampler == "random" else self._sobol()
        for point in itertools.islice(points, len(sampled) + _SPREAD_TRIES):
            pairs = zip(self._space.parameters.items(), point, strict=True)
            yield {key: parameter.at(place) for (key, parameter), place in pairs}

    def _random(self, count: int) -> Iterator[list[float]]:
        draw = random.Random(f"{self._seed}/{count}")
        while True:
            yield [draw.random() for _ in self._space.parameters]

    def _sobol(self) -> Iterator[list[float]]:
        """Points that cover the space evenly, so that a few trials leave no range untried."""
        from scipy.stats.qmc import Sobol

        sequence = Sobol(len(self._space.parameters), seed=self._seed)
        while True:
            yield from sequence.random(64).tolist()

    def _carried_over(self, params: Params) -> Params:
        """Another study's values, with the middle of any range that they miss."""
        ranges = self._space.parameters.items()
        places = {key: p.place(params[key]) if key in params else None for key, p in ranges}
        return {key: p.at(0.5 if (place := places[key]) is None else place) for key, p in ranges}

    def _runs(self, params: Params) -> bool:
        try:
            self._space.config_for(params)
        except InputError:
            return False
        return True


def sampler_for(settings: SearchSettings, planned: int) -> str:
    """A Gaussian process learns from a handful of trials, but its cost grows with their cube."""
    if settings.sampler != "auto":
        return settings.sampler
    return "gp" if planned <= _MOST_FOR_GP else "tpe"


def _startup(planned: int) -> int:
    """Optuna's own ten random trials would be all of a small study."""
    return min(10, max(3, planned // 3))


def sampling(settings: SearchSettings, planned: int | None, earlier: int) -> str:
    """How the values will be chosen, as a clause."""
    sampler, spread = sampler_for(settings, planned or 0), "spread evenly (Sobol)"
    if sampler not in ("gp", "tpe"):
        return {"grid": "taken from a grid", "random": "drawn at random"}.get(sampler, spread)
    guided = "guided by the results so far" + f" ({sampler})" * bool(planned)
    if earlier >= 3:
        return guided
    if planned is None:
        return f"{spread} at first, then {guided}"
    first = _startup(planned)
    return spread if planned <= first else f"{spread} for {first} trials, then {guided}"


def grid(space: SearchSpace) -> list[Params]:
    """Every combination, shuffled, so that a grid cut short still covers the space."""
    ranges = space.parameters
    if continuous := [key for key in ranges if ranges[key].levels is None]:
        raise InputError(
            f"{space.path}: a grid needs a `step` or a list of values for {continuous[0]}"
        )
    if (size := math.prod(p.levels or 0 for p in ranges.values())) > MAX_GRID:
        raise InputError(
            f"{space.path}: the grid has {size:,} points, and the limit is {MAX_GRID:,}; "
            "use `sampler: qmc`"
        )
    columns = (map(p.level, range(p.levels or 0)) for p in ranges.values())
    points = [dict(zip(ranges, values, strict=True)) for values in itertools.product(*columns)]
    random.Random(space.base.seed).shuffle(points)
    return points
