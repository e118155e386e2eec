"""Pace: the one thing that moves the learning rate from step to step.

A step's size is its update KL, which means the same on any model, as a learning rate does not.
The pace learns how large a step a learning rate makes, and picks the rate for the size it wants.
"""

import math
from dataclasses import dataclass

from pydantic import BaseModel, Field

from autotune.watchdog.config import WatchdogConfig
from trainer.knobs import Knobs
from trainer.signals import Signals

_RUN_BUDGET, _LARGEST_SHARE = 0.8, 0.05
"""A run's steps add up to this share of the entropy, and none aims for more than that share. So
short runs take large steps, and every run takes smaller ones as the model grows sure."""
_FADING_SHARE = 0.5
"""Over this last share of the run the rate falls to nothing, which averages out the noise."""
_SAFE_SHARE, _DANGER, _ALWAYS_SAFE = 0.02, 3.0, 0.02
"""A step is dangerous at that many times its target or this share of the entropy, plus that KL."""
_MOMENTUM = 0.9
_GAIN, _MOST_SURPRISE = 0.25, 1.5
"""Each step corrects the logarithm of `reach` by this share of its error, counted up to that.
Sizes have a long tail, so it is the typical step that is steered, and not the mean."""
_APPROACH, _AT_TARGET = 0.2, 0.06
"""Under `hold` a step covers this share of the way left to the KL target, plus that of all."""
_TO_LIMIT = 0.4
"""Under a drift limit a step covers at most this share of the way left to it."""
_NEAR, _LONGEST_LEAP, _HIGHEST_RATE = 1.4, 100.0, 0.01
"""The search ends within this factor of its aim, moves by at most that, and goes no higher."""
_BLUR = 3.0
"""A size under this many times what rounding alone gives says only that the step was small."""
_LEAST_ENTROPY = _SLOWEST = 0.01
"""Floors that keep the rate above zero."""


@dataclass(frozen=True)
class Course:
    """Where the run stands, and what its user asked for."""

    step: int
    total_steps: int
    knobs: Knobs
    lr: float | None
    """The configured learning rate; `None` for `auto`."""


class Pace(BaseModel):
    config: WatchdogConfig = Field(exclude=True)
    guards: bool = Field(exclude=True)
    """Without the step guard, only `hold` moves the rate."""
    reach: float | None = None
    """A step's update KL, over the entropy and the square of the learning rate."""
    overruled: bool = False
    """Whether the configured rate has made a dangerous step, and so is only a ceiling now."""
    lr_ceiling: float | None = None
    """Set by a rollback."""
    drift_limit: float | None = None
    """With a learned reward, the reference KL at which the run must have come to rest."""
    updates: int = 0
    entropy: float = 1.0
    kl: float = 0.0
    schedule: float = 1.0
    """The share of the learning rate that the run's own schedule let through in the last step."""

    def rate(self, course: Course) -> float:
        """The learning rate for the next step, before the schedule."""
        knobs, ceiling = course.knobs, self._ceiling(course)
        if self.reach is None:
            # Nothing yet foretells a step's size, and `hold` may be unable to take one back.
            wary = knobs.kl_controller == "hold" and course.lr is not None and not self.updates
            return min(knobs.lr, ceiling / _LONGEST_LEAP if wary else ceiling)
        if (wanted := self._wanted(course)) == math.inf:
            return ceiling
        return min(math.sqrt(wanted / self.reach / self.entropy), ceiling)

    def limit(self, course: Course, entropy: float | None) -> float:
        """The update KL above which a step is dangerous."""
        entropy = entropy or self.entropy
        limit = _DANGER * max(self._target(course, entropy), _SAFE_SHARE * entropy) + _ALWAYS_SAFE
        if self._leads(course):
            return limit
        # At one rate Adam's first steps are its largest, until momentum averages out the noise.
        left = _MOMENTUM ** (self.updates + 1)
        return limit * math.sqrt((1 + left) / (1 - left))

    def retry(self, course: Course, signals: Signals, *, dangerous: bool) -> float | None:
        """The learning rate at which to take this step again, or `None` if it may stand."""
        self._see(course, signals)
        wanted, size, lr = self._wanted(course), _size(signals), course.knobs.lr
        searching = self.reach is None and wanted < math.inf and _has_signal(signals)
        if not (dangerous or searching):
            return None
        # The search aims at a size that can be measured, and the square law does the rest.
        wanted = max(wanted * self.schedule**2, 2 * _blur(signals))
        scale = math.sqrt(wanted / size) if size else math.inf
        scale = min(max(scale, 1 / _LONGEST_LEAP), _LONGEST_LEAP, self._ceiling(course) / lr)
        return lr * scale if dangerous or not 1 / _NEAR < scale < _NEAR else None

    def learn(self, course: Course, signals: Signals, *, outright: bool = False) -> None:
        """Take in a step's size. `outright` drops what earlier steps have shown."""
        self._see(course, signals)
        size = _size(signals)
        if not size or not signals.lr or not (outright or _has_signal(signals)):
            return
        seen = size / self.entropy / signals.lr**2
        if self.reach is None or outright:
            self.reach = seen if seen < math.inf else self.reach
        elif size < _blur(signals):
            self.reach = min(self.reach, seen)
        else:
            surprise = min(max(math.log(seen / self.reach), -_MOST_SURPRISE), _MOST_SURPRISE)
            self.reach *= math.exp(_GAIN * surprise)

    def start_over(self, course: Course) -> float:
        """After a step so large that its size says little: a rate to search again from."""
        self.reach = None
        return course.knobs.lr / _LONGEST_LEAP

    def follow(self, signals: Signals) -> None:
        """Take in a step that stands."""
        self.updates += 1
        if signals.kl is not None and math.isfinite(signals.kl):
            self.kl = (self.kl + max(signals.kl, 0.0)) / 2

    def is_held_back(self, course: Course) -> bool:
        """Whether the drift limit is what keeps the steps small."""
        if self.reach is None or self.drift_limit is None:
            return False
        binds = self._wanted(course) == self._within_drift() < self._target(course, self.entropy)
        return (
            binds and self.kl > self.drift_limit / 2 and self.rate(course) < self._ceiling(course)
        )

    def _see(self, course: Course, signals: Signals) -> None:
        if signals.entropy is not None and math.isfinite(signals.entropy):
            self.entropy = max(signals.entropy, _LEAST_ENTROPY)
        self.schedule = signals.lr / course.knobs.lr if signals.lr else self.schedule

    def _leads(self, course: Course) -> bool:
        """Whether the target sets the rate. Otherwise the configured rate stands."""
        guard = self.config.guard
        asked = course.lr is None or guard.target_kl is not None or guard.max_lr_factor > 1
        return self.guards and (asked or self.overruled)

    def _ceiling(self, course: Course) -> float:
        factor = self.config.guard.max_lr_factor if self.guards else 1
        highest = _HIGHEST_RATE if course.lr is None else course.lr * factor
        return min(highest, self.lr_ceiling or math.inf)

    def _target(self, course: Course, entropy: float) -> float:
        share = min(_RUN_BUDGET / course.total_steps, _LARGEST_SHARE)
        return self.config.guard.target_kl or share * entropy

    def _wanted(self, course: Course) -> float:
        """The size for the next step: the target, within every cap."""
        sizes = [self._within_drift()]
        if self._leads(course):
            left = (course.total_steps - course.step + 1) / course.total_steps / _FADING_SHARE
            # A schedule that already lowers the rate is not doubled.
            fade = 1 if self.config.guard.target_kl else min(max(left, _SLOWEST) / self.schedule, 1)
            sizes.append(self._target(course, self.entropy) * fade**2)
        if course.knobs.kl_controller == "hold":
            # Roots of KL add up as distances do.
            covered = math.sqrt(self.kl / (target := course.knobs.kl_target))
            share = _APPROACH * max(1 - covered, 0) + _AT_TARGET / max(covered, 1)
            sizes.append(share**2 * target)
        return min(sizes)

    def _within_drift(self) -> float:
        """No penalty holds the run at this limit, so the steps all but stop on the way to it."""
        if self.drift_limit is None:
            return math.inf
        left = max(1 - math.sqrt(self.kl / self.drift_limit), _SLOWEST)
        return (_TO_LIMIT * left) ** 2 * self.drift_limit


def _size(signals: Signals) -> float:
    """Update KL, as if it went on growing as the square of a step. Past one nat it is linear."""
    kl = signals.update_kl or 0.0
    return kl * max(kl, 1) if math.isfinite(kl) else math.inf


def _blur(signals: Signals) -> float:
    return _BLUR * (signals.rounding_kl or 0.0)


def _has_signal(signals: Signals) -> bool:
    """Without it the step is only momentum and penalty, and says nothing of the next one's size."""
    return signals.no_signal_groups != 1 and signals.grad_norm != 0
