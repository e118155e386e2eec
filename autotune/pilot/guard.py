"""The step guard: it bounds how far one step moves the policy."""

import math
from dataclasses import dataclass, replace

from autotune.pilot.actions import Action, act, note
from autotune.pilot.state import Stateful
from autotune.watchdog.noise import quantile
from autotune.watchdog.verdict import Severity, Verdict
from trainer.knobs import Knobs
from trainer.signals import Signals

_RATES_KEPT = 256
_STEEPEST_CLIMB = 3.0
# A rate has proved itself once this many steps have stood, with no lower one among the newest.
_PROVING_STEPS, _NEWEST_STEPS = 3, 16
# A step may be this many times larger if a quarter of the newest were under that share of their
# target, and if under that share of its prompts had nothing to teach.
_SPIKE_ALLOWANCE, _SMALL_STEP, _MOST_IDLE, _SIZES_KEPT = 5.0, 0.2, 0.3, 8


@dataclass(frozen=True)
class StepSize:
    """One step's size, beside the size that it should have had."""

    step: int
    update_kl: float
    target_kl: float

    def exceeds(self, times: float) -> bool:
        return not self.update_kl <= self.target_kl * times

    def scale_to(self, wanted_kl: float) -> float:
        """What the learning rate must be multiplied by, for a step of that size.

        KL grows as the square of a small step. Past about one nat it grows only linearly.
        """
        moved = self.update_kl
        if not math.isfinite(moved):
            return 0.0
        return math.sqrt(wanted_kl / moved / max(moved, 1)) if moved > 0 else math.inf

    def verdict(self, times: float, severity: Severity) -> Verdict:
        limit = self.target_kl * times
        seen = f"update KL was {self.update_kl:.3g}, over the limit of {limit:.3g}"
        if not math.isfinite(self.update_kl):
            seen = "the step left the policy not finite"
        evidence = {"update_kl": self.update_kl, "limit": limit}
        return Verdict("step_guard", self.step, severity, seen, evidence)

    def remark(self, rule: str, seen: str) -> Verdict:
        return Verdict(rule, self.step, "note", seen, {"update_kl": self.update_kl})


class StepGuard(Stateful):
    lr_ceiling: float | None = None
    """Set by a remedy, so that the guard does not climb back over it."""
    first_update: int | None = None
    """The `policy_step` of the policy's first update, which a critic's warm-up delays."""
    retries: int = 0
    rates: list[float] = []
    """The learning rates of the newest steps that the guard kept."""
    sizes: list[float] = []
    """The newest kept steps' update KL, as a share of its target."""
    last_update_kl: float = 0.0
    last_was_large: bool = False
    """Whether that was over the limit for a cut."""
    safe_rates: list[float | None] = []
    """For each of the newest tries, if large, the rate at which it would only just have stood."""
    cut_fell_short: bool = False
    """Whether the last undo called for a deeper cut than one step may make."""

    def target_kl(self, policy_step: int) -> float:
        """The update KL to aim for in the step that brings the policy to `policy_step`.

        Adam's momentum averages the noise out of the gradient, but only once it has several to
        average. Judged by its first step, a good rate would look four times too large.
        """
        updates = max(policy_step - (self.first_update or policy_step), 0) + 1
        left = self.config.guard.momentum**updates
        return self.config.guard.target_kl * (1 + left) / (1 - left)

    def measure(self, signals: Signals) -> StepSize:
        policy_step = signals.policy_step or signals.step
        self.first_update = self.first_update or policy_step
        size = StepSize(signals.step, signals.update_kl or 0.0, self.target_kl(policy_step))
        if self._is_spike(size, signals):
            return replace(size, target_kl=size.target_kl * _SPIKE_ALLOWANCE)
        return size

    def resized(self, size: StepSize, knobs: Knobs) -> dict[str, float]:
        """The rate that would have hit the target."""
        return {"lr": knobs.lr * max(size.scale_to(size.target_kl), self.config.guard.deepest_cut)}

    def must_undo(self, size: StepSize, knobs: Knobs) -> bool:
        config = self.config.guard
        safe, limit = None, config.undo_above * size.target_kl
        if size.target_kl < size.update_kl < math.inf:
            safe = knobs.lr * math.sqrt(limit / size.update_kl)
        self.safe_rates = [*self.safe_rates[1 - _NEWEST_STEPS :], safe]
        # A rate that is known to be too high gets none of the allowance for noise.
        return size.exceeds(1 if self.retries and self.cut_fell_short else config.undo_above)

    def undo(self, size: StepSize, knobs: Knobs) -> Action:
        config = self.config.guard
        times = config.undo_above if size.exceeds(config.undo_above) else 1
        verdict, before = size.verdict(times, "warning"), size.step - 1
        self.retries += 1
        if self.retries > config.max_retries:
            done = f"stopped, since {config.max_retries} tries at ever smaller rates did no better"
            return act(verdict, "stop", done, restore_to=before)
        changes = self.resized(size, knobs)
        self.cut_fell_short = changes["lr"] <= knobs.lr * config.deepest_cut
        return act(verdict, "undo", "undid the step", knobs, changes, before)

    def keep(self, size: StepSize, knobs: Knobs, ceiling: float) -> list[Action]:
        """After a step that stands: report a retry, then cut the rate or let it climb."""
        config, actions, moved, proven = self.config.guard, [], size.update_kl, self._proven_rate()
        if self.retries:
            seen = f"the retry on the same rollouts worked, with an update KL of {moved:.3g}"
            actions.append(note(size.remark("step_guard", seen)))
        self.retries, self.last_update_kl = 0, moved
        self.rates = [*self.rates[-_RATES_KEPT:], knobs.lr]
        self.sizes = [*self.sizes[1 - _SIZES_KEPT :], moved / size.target_kl]
        # Update KL is a noisy estimate, so one large step is no reason to slow a good run.
        large = size.exceeds(config.cut_above)
        again, self.last_was_large = large and self.last_was_large, large

        if size.exceeds(config.undo_above):
            verdict, done = (
                size.verdict(config.undo_above, "warning"),
                "skipped any remaining mini-batches",
            )
            return [*actions, act(verdict, "adjust", done, knobs, self.resized(size, knobs))]
        if again:
            verdict, lr = size.verdict(config.cut_above, "note"), knobs.lr / config.cut_by
        elif (lr := min(proven, ceiling)) > knobs.lr:
            seen = "the steps before the undone one were within their limits, "
            seen += "so its batch was at fault"
            verdict = size.remark("step_room", seen)
        # A step of exactly zero taught nothing, and so says nothing about the rate.
        elif moved > 0 and not size.exceeds(config.climb_below) and knobs.lr < ceiling:
            seen = f"update KL was only {moved:.2g}, for a target of {size.target_kl:.2g}"
            verdict, lr = size.remark("step_room", seen), min(self._climbed(size, knobs), ceiling)
            if lr <= knobs.lr:
                return actions
        else:
            return actions
        return [*actions, act(verdict, "adjust", "", knobs, {"lr": lr})]

    def _is_spike(self, size: StepSize, signals: Signals) -> bool:
        """Whether a large step is the work of a few odd responses, and not of the learning rate.

        Pushing an unlikely response down moves its tokens by many nats, and harms nothing. With a
        sparse reward there is no such allowance, since what a step breaks is not taught again.
        """
        config = self.config.guard
        return (
            size.exceeds(config.cut_above)
            and size.update_kl <= config.undo_above * config.target_kl * _SPIKE_ALLOWANCE
            and (signals.no_signal_groups or 0) < _MOST_IDLE
            and len(self.sizes) >= _PROVING_STEPS
            and quantile(self.sizes, 0.25) < _SMALL_STEP
        )

    def _climbed(self, size: StepSize, knobs: Knobs) -> float:
        """Back to the usual rate of late, the climb is as quick as the size of the step allows.

        With a sparse reward a few batches make huge steps, and each leaves a deep cut behind.
        The small steps between them are no reason to go higher than those batches could bear.
        """
        config = self.config.guard
        room = math.sqrt(config.climb_below * size.target_kl / size.update_kl)
        usual = quantile(self.rates[-_NEWEST_STEPS:], 0.75)
        safe = min(filter(None, self.safe_rates), default=math.inf)
        slowly = min(knobs.lr * config.climb_by, max(usual, safe))
        return max(slowly, min(knobs.lr * min(room, _STEEPEST_CLIMB), usual))

    def _proven_rate(self) -> float:
        """The rate to go back to after a lone undone step, or 0.

        One odd batch says little about the rate, and the climb from a deep cut takes many steps.
        The retry's own rate joins the record, so a second undo soon afterwards keeps its cut.
        """
        lone = self.retries == 1 and not self.last_was_large
        return min(self.rates[-_NEWEST_STEPS:]) if lone and len(self.rates) >= _PROVING_STEPS else 0
