"""Replays a log through the watchdog, one record at a time, and says how the run stands."""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import replace

from autotune.outside.doctor.assessment import FEW_RECORDS, assess, slips, trend
from autotune.outside.doctor.diagnosis import Diagnosis, Health, OnsetContext
from autotune.outside.logs.records import Recorder
from autotune.process.redaction import hide
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History
from autotune.watchdog.noise import mean, median
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

MOST_FINDINGS = 1000

_COMPARED = ("entropy", "summed_entropy", "response_tokens", "truncated", "kl", "summed_kl",
             "grad_norm", "engine_kl")  # fmt: skip
_CONTEXT_RECORDS = 8
_ALL_CHECKS = 1000


class Replay:
    def __init__(self, config: WatchdogConfig | None = None) -> None:
        config = config or WatchdogConfig()
        self.findings: list[Verdict] = []
        self._watchdog = Watchdog(config, rules=RULES.values())
        # Healthy runs often breach the table's row for a collapse, and its detector says more.
        noted = [rule for rule in RULES.values() if not (rule.detector and rule.ruins)]
        self._rows = list(dict.fromkeys(rule.row for rule in noted if rule.row))
        self._check = config.table.check_steps
        self._raised: dict[str, tuple[Verdict, OnsetContext, int]] = {}
        self._lineage: deque[tuple[int, int]] = deque(maxlen=100_000)
        self._first: int | None = None
        self._last: int | None = None
        self._fallen: Verdict | None = None
        self._count = 0

    def observe(self, signals: Signals) -> list[Verdict]:
        """The new findings. Nothing that comes later changes them."""
        found, position = [], signals.policy_step
        if self._last is None:
            self._first = signals.step
        elif signals.step < self._last:
            found = self._restart(signals.step)
        attempt, self._last = signals.step != self._last, signals.step
        held = self._lineage[-1][0] if self._lineage else -1
        if position == held and attempt:
            return found  # An attempt that was undone says nothing about the weights.
        self._count += 1
        fallen = self._watchdog.standing.get("collapse") or self._fallen
        verdicts = self._watchdog.observe(signals)
        if fallen or self._watchdog.standing:
            self._remember(verdicts)
            found += verdicts + self._recovery(fallen, signals.step)
        found += self._notes()
        if position is not None and position < held:
            found.append(self._roll_back(signals.step, position))
        elif position is not None and attempt:
            self._lineage.append((position, signals.step))
        if found:
            found = found[: MOST_FINDINGS - len(self.findings)]
            self.findings += found
        return found

    def diagnosis(self, recorder: Recorder) -> Diagnosis:
        history = self._watchdog.history
        verdict, trouble = self._health()
        others = [
            v for v in self._watchdog.standing.values() if not trouble or v.rule != trouble.rule
        ]
        warnings = [v for v in others if v.severity == "warning"]
        alarms = [v for v in others if v.severity == "alarm" and verdict == "degraded"]
        if trouble is None:
            warnings += slips(self._watchdog.view)
        summary, gained = self._progress()
        if trouble:
            summary = "; ".join(v.seen for v in [trouble, *alarms[-1:]])
        elif recorder.problems:
            verdict, summary = "degraded", "; ".join(recorder.problems)
        context = self._onset_context(trouble or next(iter(warnings), None))
        until = (self._last or 0) + 1
        if trouble:
            until = min(_newest_sound_step(v, context) for v in [trouble, *alarms])
        else:
            context = replace(context, last_good_step=_context(history, until).last_good_step)
        crash = recorder.ending.failure
        if crash and crash.kind == "interrupted" and recorder.records:
            crash = None
        return Diagnosis(
            format=recorder.format or "unknown",
            records=recorder.records,
            first_step=self._first,
            last_step=self._last,
            keys=recorder.keys.used(),
            logged_keys=frozenset(recorder.keys.seen),
            verdict=verdict,
            summary=summary,
            trouble=trouble,
            warnings=warnings,
            not_finite=list(history.not_finite),
            gained=gained,
            context=context,
            newest_sound_step=until,
            checkpoint=recorder.checkpoints.latest(until),
            settings=dict(recorder.settings),
            ended=recorder.ending.ended,
            failure=crash and replace(crash, quote=hide(crash.quote)),
            findings=list(self.findings),
            notices=self._notices(recorder),
        )

    @property
    def judges(self) -> bool:
        """Whether the log has shown enough to be called anything."""
        return bool(self._watchdog.history["reward"]) or self._health()[0] != "healthy"

    def _restart(self, step: int) -> list[Verdict]:
        self._forget(step - 1)
        seen = f"the job went back from step {self._last}, and what it undid no longer counts"
        note = [Verdict("resumed", step, "note", seen)]
        return note if sum(old.rule == "resumed" for old in self.findings[-20:]) < 20 else []

    def _roll_back(self, step: int, position: int) -> Verdict:
        while len(self._lineage) > 1 and self._lineage[-1][0] > position:
            self._lineage.pop()
        restored = self._lineage[-1][1]
        self._forget(restored)
        return Verdict("rolled_back", step, "note", f"the run was rolled back to step {restored}")

    def _remember(self, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            self._raised[verdict.rule] = (verdict, OnsetContext(), self._count)
        for rule, standing in self._watchdog.standing.items():
            verdict, _, count = self._raised.setdefault(
                rule, (standing, OnsetContext(), self._count)
            )
            if (verdict.onset_step, verdict.severity) != (standing.onset_step, standing.severity):
                verdict, count = standing, self._count
            if self._count - count <= _CONTEXT_RECORDS:
                context = _context(self._watchdog.history, verdict.onset_step or verdict.step)
                self._raised[rule] = (verdict, context, count)

    def _recovery(self, fallen: Verdict | None, step: int) -> list[Verdict]:
        standing = self._watchdog.standing
        if fallen is None or "collapse" in standing or "reward_falling" in standing:
            self._fallen = fallen
            return []
        self._fallen = None
        seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
        return [Verdict("recovered", step, "note", seen)]

    def _forget(self, step: int) -> None:
        self._watchdog.rewind(step)
        self._raised.clear()
        self._fallen = None

    def _notes(self) -> list[Verdict]:
        """Each row of the fixed table is noted at its first breach only."""
        history, notes = self._watchdog.history, []
        # The rows look only at whole checks, and a long run needs only some of those.
        if self._count > _ALL_CHECKS and len(history["reward"].steps) % (16 * self._check):
            return []
        for row in self._rows[:]:
            if verdict := row.detect(self._watchdog.view):
                self._rows.remove(row)
                # A row may share its name with a detector, whose alarm means far more.
                name = f"table_{verdict.rule}" if RULES[verdict.rule].detector else verdict.rule
                seen = f"{verdict.seen} (fixed table)"
                notes.append(Verdict(name, verdict.step, "note", seen, verdict.evidence))
        return notes

    def _health(self) -> tuple[Health, Verdict | None]:
        return assess(self._watchdog.view, {rule: old[0] for rule, old in self._raised.items()})

    def _onset_context(self, trouble: Verdict | None) -> OnsetContext:
        history = self._watchdog.history
        if trouble and trouble.rule in self._raised:
            context = self._raised[trouble.rule][1]
        else:
            onset = trouble.onset_step if trouble else None
            context = _context(history, (self._last or 0) + 1 if onset is None else onset)
        end = {name: median(history[name].last(3)) for name in _COMPARED if history[name]}
        return replace(context, end=end)

    def _progress(self) -> tuple[str, bool]:
        """What the reward and the validation score did, and whether either clearly rose."""
        history = self._watchdog.history
        values, scores = history["reward"].values, history["score"].values
        if len(values) < FEW_RECORDS:
            return f"reward is {values[-1]:.3g}" if values else "no step was logged", False
        start, end, sigmas = trend(values)
        words = f"reward {'rose' if sigmas > 0 else 'slipped'} from {start:.3g} to {end:.3g}"
        if abs(sigmas) <= 2:
            words = f"reward went from {start:.3g} to {end:.3g}, which is within its noise"
        if len(scores) > 1:
            words += f"; validation went from {scores[0]:.3g} to {scores[-1]:.3g}"
        return words, sigmas > 2 or (len(scores) > 1 and trend(scores).sigmas > 2)

    def _notices(self, recorder: Recorder) -> list[str]:
        notices = recorder.notices + recorder.keys.caveats()
        if 0 < (judged := len(self._watchdog.history["reward"])) < FEW_RECORDS:
            notices.append(f"{judged} records are too few to judge a run by.")
        if (caught := recorder.ending.suspect) and caught.caught:
            notices.append(
                f"A worker printed an error at line {caught.line:,}, and nothing shows that it "
                f"ended the job: {hide(caught.quote)}"
            )
        if survived := recorder.ending.survived:
            notices.append(
                f"Training went on after an error {survived} time{'s' * (survived > 1)}."
            )
        if len(self.findings) == MOST_FINDINGS:
            notices.append(f"Only the first {MOST_FINDINGS:,} findings are listed.")
        return notices


def _newest_sound_step(trouble: Verdict, context: OnsetContext) -> int:
    """Validation measures the weights after its step, but a reward those from before it."""
    onset = trouble.onset_step or trouble.step
    if RULES[trouble.rule].after_update:
        return onset - 1
    return min(onset - 2, context.last_good_step or 0)


def _context(history: History, onset: int) -> OnsetContext:
    def split(name: str) -> tuple[list[float], list[float]]:
        track = history[name]
        at = bisect_left(track.steps, onset)
        return track.values[max(0, at - 32) : at], track.values[at:][-4:]

    context = OnsetContext()
    steps = history["reward"].steps or history["policy_loss"].steps
    if good := bisect_left(steps, onset):
        context.last_good_step = steps[good - 1]
    for name in _COMPARED:
        before, after = split(name)
        if before:
            context.start[name] = median(history[name].values[: min(3, len(before))])
            context.before[name] = median(before)
        if after:
            context.after[name] = median(after)
    rates = history["lr"].values[: bisect_right(history["lr"].steps, onset)]
    context.lr = next((rate for rate in reversed(rates[-2:]) if rate), None)
    context.peak_lr = max(rates, default=0) or None
    alike, variances = history["no_signal_groups"].last(16), history["reward_variance"].last(16)
    context.responses_differ = (
        mean(alike) < 0.9 if alike else bool(variances) and median(variances) > 0
    )
    before, after = split("kl_coef")
    context.kl_coef = (before[-1:] or after or [0])[0] or None
    context.longest_response = max(history["response_tokens"].last(32), default=None)
    return context
