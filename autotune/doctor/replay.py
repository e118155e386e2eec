"""Replays a log through the watchdog, one record at a time, and says how the run stands."""

from bisect import bisect_left
from collections import deque

from autotune.doctor.diagnosis import Diagnosis, Health, OnsetContext
from autotune.logs.records import Recorder
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import KEPT, History
from autotune.watchdog.noise import mean, median, noise
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

MOST_FINDINGS = 1000

_RUINED_SHARE = 0.7
"""A validation score that has lost this much is a collapse, whatever the training reward does."""
_COMPARED = ("entropy", "response_tokens", "truncated", "kl", "grad_norm", "engine_kl")
_CONTEXT_RECORDS = 8
_FEW_RECORDS = 8
_ALL_CHECKS = 1000


class Replay:
    def __init__(self, config: WatchdogConfig | None = None) -> None:
        config = config or WatchdogConfig()
        self.findings: list[Verdict] = []
        self._watchdog = Watchdog(config)
        self._falling_share = config.detectors.falling_share
        self._rows = list(dict.fromkeys(rule.row for rule in RULES.values() if rule.row))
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
        verdict, trouble = self._health()
        context = (
            self._raised[trouble.rule][1] if trouble and trouble.rule in self._raised else None
        )
        summary = trouble.seen if trouble else self._progress()
        if verdict == "healthy" and recorder.problems:
            verdict, summary = "degraded", "; ".join(recorder.problems)
        if context is None:
            history = self._watchdog.history
            context = _context(history, (trouble and trouble.onset_step) or (self._last or 0) + 1)
        until = _newest_sound_step(trouble, context) if trouble else (self._last or 0) + 1
        return Diagnosis(
            format=recorder.format or "unknown",
            records=recorder.records,
            first_step=self._first,
            last_step=self._last,
            keys=recorder.keys.used(),
            verdict=verdict,
            summary=summary,
            trouble=trouble,
            context=context,
            newest_sound_step=until,
            checkpoint=recorder.checkpoints.latest(until),
            ended=recorder.ending.ended,
            failure=recorder.ending.failure,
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
            if verdict.onset_step != standing.onset_step:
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
                # Two rows share a name with a detector, whose alarm means far more.
                name = f"table_{verdict.rule}" if RULES[verdict.rule].detector else verdict.rule
                seen = f"{verdict.seen} (fixed table)"
                notes.append(Verdict(name, verdict.step, "note", seen, verdict.evidence))
        return notes

    def _health(self) -> tuple[Health, Verdict | None]:
        standing = {
            rule: self._raised[rule][0] if rule in self._raised else verdict
            for rule, verdict in self._watchdog.standing.items()
        }
        alarms = [verdict for verdict in standing.values() if verdict.severity == "alarm"]
        if ruin := [verdict for verdict in alarms if RULES[verdict.rule].ruins]:
            return "collapsed", min(ruin, key=lambda verdict: verdict.onset_step or 0)
        if alarms:
            lost = self._watchdog.standing[alarms[0].rule].evidence.get("share", 0)
            return "collapsed" if lost >= _RUINED_SHARE else "degraded", alarms[0]
        if "stalled" in standing:
            return "stalled", standing["stalled"]
        if "reward_falling" in standing and self._has_lasted(standing["reward_falling"]):
            return "degraded", standing["reward_falling"]
        broken = self._raised.get("non_finite")
        if broken and broken[0].severity == "alarm":
            return "degraded", broken[0]
        rewards = self._watchdog.history["reward"]
        if 3 <= len(rewards) < KEPT and len(set(rewards.values)) == 1:
            seen = f"reward has been {rewards.first:.3g} from the start"
            evidence = {"reward": rewards.first}
            return "stalled", Verdict(
                "stalled", rewards.steps[-1], "warning", seen, evidence, rewards.steps[0]
            )
        return "healthy", None

    def _has_lasted(self, fall: Verdict) -> bool:
        """A dip in the last few records is not yet a worse model, nor is one that is passing."""
        track = self._watchdog.history["reward"]
        since = len(track) - bisect_left(track.steps, fall.onset_step or fall.step)
        tail = max(5, min(len(track) // 10, 30))
        lost = fall.evidence["before"] - mean(track.last(tail))
        return since >= tail and lost >= self._falling_share * fall.evidence["stake"]

    def _progress(self) -> str:
        values = self._watchdog.history["reward"].values
        if not values:
            return "no step was logged"
        size = max(1, min(len(values) // 10, 16))
        start, end = mean(values[: min(size, 8)]), mean(values[-size:])
        if len(values) < _FEW_RECORDS:
            return f"reward is {end:.3g}"
        if abs(end - start) > 2 * noise(values[-128:]) * (1 / min(size, 8) + 1 / size) ** 0.5:
            return f"reward {'rose' if end > start else 'slipped'} from {start:.3g} to {end:.3g}"
        return f"reward went from {start:.3g} to {end:.3g}, which is within its noise"

    def _notices(self, recorder: Recorder) -> list[str]:
        notices = recorder.notices + recorder.keys.caveats()
        if 0 < recorder.records < _FEW_RECORDS:
            notices.append(f"{recorder.records} records are too few to judge a run by.")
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
            context.before[name] = median(before)
        if after:
            context.after[name] = median(after)
    # The peak is the configured rate, whatever the schedule had made of it by the onset.
    context.lr = max(history["lr"].values, default=0) or None
    before, after = split("kl_coef")
    context.kl_coef = (before[-1:] or after or [0])[0] or None
    context.longest_response = max(history["response_tokens"].last(32), default=None)
    return context
