"""`actor.lr: auto`: it finds a learning rate on the first batch, and then keeps it right.

A step's size in nats means the same on any model, which a learning rate does not, so the search
aims at a size. No one size suits every batch and every part of a run, so from then on the outcome
decides: each fresh batch says whether the step before it stopped short or overshot.
"""

import math
from dataclasses import replace
from typing import Literal

from autotune.pilot.actions import Action, act, note
from autotune.pilot.guard import StepGuard, StepSize
from autotune.pilot.state import Stateful
from trainer.knobs import Knobs
from trainer.signals import Signals

RULE = "auto_lr"
_FIRST_SIZE, _SHORT_FIRST_SIZE, _SHORT_RUN = 0.2, 0.8, 40
"""The size that the search aims for, as a share of the guard's target. Small first steps are safer
with a sparse reward, but a short run has no time to climb from them."""
_FULL_ENTROPY = 0.7
"""Below it the aim shrinks in proportion. Where most tokens are certain, as in a fixed form, a
small mean KL hides a large move of the few that matter."""
_NEAR_ENOUGH, _MOST_TRIES = 1.3, 8
_BOLDEST, _BOLDEST_FOR_GOOD, _HIGHEST_RATE = 100.0, 5.0, 0.1
"""What a try may multiply the learning rate by: if it can be undone, and if it cannot."""
_WANTED, _PER_LOG_RATE = 0.3, 0.15
"""The agreement that leaves the learning rate as it is. A higher rate needs more, and a lower one
less, so batches that show nothing but noise settle it at a seventh of the one first found."""
_FIRST_GAIN, _LEAST_GAIN = 0.5, 0.08
_MEMORY = 0.8
_AFTER_UNDO = 0.85


class LearningRateTuner(Stateful):
    tries: int = 0
    found: float | None = None
    """The learning rate that the search ended on."""
    rate: float = 0.0
    """The learning rate that it wants now. The guard may keep the run below it for a while."""
    steps: int = 0
    power: float = 0.0
    """Running mean of the squared agreement, which gives it a scale."""
    log_size: float = math.log(_FIRST_SIZE)
    """Running mean of the logarithm of update KL over its target."""
    replaced: bool = False
    """Whether the user has since set a learning rate."""

    def search(
        self, size: StepSize, signals: Signals, knobs: Knobs, total_steps: int, *, undo: bool
    ) -> list[Action]:
        """With `undo`, the same batch is tried again. Without it, each try is a step of the run."""
        if not signals.lr or not _has_signal(signals):
            return []
        self.tries += 1
        # A warm-up or the `hold` controller uses only a share of the knob. A try that can be undone
        # makes up for that, so that its size is well clear of rounding.
        tried = signals.lr if undo else knobs.lr
        share = max(_SHORT_FIRST_SIZE * min(_SHORT_RUN / total_steps, 1) ** 2, _FIRST_SIZE)
        share *= min((signals.entropy or math.inf) / _FULL_ENTROPY, 1)
        scale = size.scale_to(share * size.target_kl) * signals.lr / tried
        boldest = min(_BOLDEST if undo else _BOLDEST_FOR_GOOD, _HIGHEST_RATE / tried)
        scale = min(max(scale, 1 / _BOLDEST), boldest)
        if not 1 / _NEAR_ENOUGH < scale < _NEAR_ENOUGH and self.tries < _MOST_TRIES:
            return [_routine(size, "undo" if undo else "adjust", knobs, knobs.lr * scale)]
        self.found = self.rate = tried
        seen = f"found a learning rate of {tried:.2g} in {self.tries} tries, at which a step moves "
        told = note(size.remark(RULE, f"{seen}the policy by {size.update_kl:.2g} nats a token"))
        return [told] if tried == knobs.lr else [told, _routine(size, "undo", knobs, tried)]

    def keep(
        self, guard: StepGuard, size: StepSize, signals: Signals, knobs: Knobs
    ) -> list[Action]:
        """After a step that stands. `rate` is the guard's ceiling, and the run moves with it."""
        if not self.found:
            return []
        limit = guard.lr_ceiling or math.inf
        before = self.rate = min(self.rate, limit)
        self._follow(
            size, replace(signals, agreement=None) if guard.retries else signals, self.found
        )
        actions = guard.keep(size, knobs, before)
        lr = next((one.changes["lr"] for one in actions if one.changes), knobs.lr)
        lr = min(lr, before) * min(self.rate, limit) / before
        return [*actions, _routine(size, "adjust", knobs, lr)]

    def _follow(self, size: StepSize, signals: Signals, found: float) -> None:
        if size.update_kl > 0:
            ratio = math.log(size.update_kl / size.target_kl)
            self.log_size += (1 - _MEMORY) * (min(ratio, 2.0) - self.log_size)
        if signals.agreement is None or not _has_signal(signals):
            return
        self.steps += 1
        self.power += max(1 - _MEMORY, 1 / self.steps) * (signals.agreement**2 - self.power)
        agreed = signals.agreement / math.sqrt(self.power) if self.power else 0.0
        pull = agreed - _WANTED - _PER_LOG_RATE * math.log(self.rate / found)
        # A step that was held short agrees for that reason, and says nothing of a longer one.
        held_short = (signals.lr or 0) < self.rate / _NEAR_ENOUGH
        if held_short:
            pull = min(pull, 0.0)
        pull -= max(self.log_size, 0.0)
        gain = max(_FIRST_GAIN / math.sqrt(self.steps + 1), _LEAST_GAIN)
        self.rate *= math.exp(gain * pull * (1 - (signals.no_signal_groups or 0)) ** 0.5)

    def overshot(self) -> None:
        self.rate *= _AFTER_UNDO


def _routine(size: StepSize, kind: Literal["undo", "adjust"], knobs: Knobs, lr: float) -> Action:
    before = size.step - 1 if kind == "undo" else None
    action = act(size.remark(RULE, "tuning"), kind, "", knobs, {"lr": lr}, before)
    return replace(action, routine=True)


def _has_signal(signals: Signals) -> bool:
    """Without it the gradient is zero, or only the penalty's."""
    return signals.no_signal_groups != 1 and signals.grad_norm != 0
