"""Replays a log through the watchdog, one record at a time, and says how the run stands."""

from collections import deque
from dataclasses import replace

from autotune.outside.doctor.assessment import assess, best_stretch
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.logs.records import Recorder
from autotune.process.redaction import hide
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

FIXED = " (fixed table)"
"""Ends a finding that is only a breach of the monitoring table."""
_MOST_FINDINGS, _ALL_CHECKS = 1000, 256


class Replay:
    def __init__(self) -> None:
        self.findings: list[Verdict] = []
        self._watchdog = Watchdog(WatchdogConfig(), rules=RULES.values(), patient=True)
        # Healthy runs often breach the table's row for a collapse, and its detector says more.
        noted = [rule for rule in RULES.values() if not (rule.detector and rule.ruins)]
        self._rows = list(dict.fromkeys(rule.row for rule in noted if rule.row))
        self._raised: dict[str, Verdict] = {}
        """The newest of each trouble since the weights were last replaced."""
        self._lineage: deque[tuple[int, int]] = deque(maxlen=100_000)
        self._first: int | None = None
        self._last: int | None = None

    def observe(self, signals: Signals) -> list[Verdict]:
        """The new findings. Nothing that comes later changes them."""
        found, step, position = [], signals.step, signals.policy_step
        if self._last is None:
            self._first = step
        elif step < self._last:
            seen = f"the job went back from step {self._last}, and what it undid no longer counts"
            found.append(Verdict("resumed", step, "note", seen))
            self._forget(step - 1)
        attempt, self._last = step != self._last, step
        held = self._lineage[-1][0] if self._lineage else -1
        if position == held and attempt:
            return found  # An attempt that was undone says nothing about the weights.
        if verdicts := self._watchdog.observe(signals):
            self._raised.update((verdict.rule, verdict) for verdict in verdicts)
        found += verdicts + self._notes()
        fallen = self._raised.get("collapse")
        if fallen and self._watchdog.standing.keys().isdisjoint(("collapse", "reward_falling")):
            seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
            found.append(Verdict("recovered", step, "note", seen))
            del self._raised["collapse"]
        if position is not None and position < held:
            found.append(self._roll_back(step, position))
        elif position is not None and attempt:
            self._lineage.append((position, step))
        if found := found[: _MOST_FINDINGS - len(self.findings)]:
            self.findings += found
        return found

    def diagnosis(self, recorder: Recorder) -> Diagnosis:
        history, end = self._watchdog.history, (self._last or 0) + 1
        verdict, grounds, warnings = assess(self._watchdog.view, list(self._raised.values()))
        onset = (grounds[0].onset_step or grounds[0].step) if grounds else end
        steps = history["reward"].steps or history["policy_loss"].steps
        # Validation measures the weights after its step, but a reward those from before it.
        harms = ((v.onset_step or v.step) - 2 + RULES[v.rule].after_update for v in grounds)
        good = max((step for step in steps if step < onset), default=None)
        until = min(*harms, (good or 0) if steps else end) if grounds else end
        stretch = best_stretch(history["reward"], self.findings, until) if grounds else None
        until, crash = stretch.last if stretch else until, recorder.ending.failure
        if crash and crash.kind == "interrupted" and recorder.records:
            crash = None
        cut = [f"Only the first {_MOST_FINDINGS:,} findings are listed."]
        return Diagnosis(
            format=recorder.format or "unknown",
            records=recorder.records,
            first_step=self._first,
            last_step=self._last,
            keys=recorder.keys.used(),
            logged_keys=frozenset(recorder.keys.seen),
            history=history,
            verdict="degraded" if recorder.problems and not grounds else verdict,
            grounds=grounds,
            warnings=warnings,
            problems=recorder.problems,
            last_good_step=good,
            newest_sound_step=until,
            best_stretch=stretch,
            checkpoint=recorder.checkpoints.latest(until),
            settings=dict(recorder.settings),
            ended=recorder.ending.ended,
            failure=crash and replace(crash, quote=hide(crash.quote)),
            findings=list(self.findings),
            notices=recorder.all_notices() + cut * (len(self.findings) == _MOST_FINDINGS),
        )

    def _roll_back(self, step: int, position: int) -> Verdict:
        while len(self._lineage) > 1 and self._lineage[-1][0] > position:
            self._lineage.pop()
        restored = self._lineage[-1][1]
        self._forget(restored)
        return Verdict("rolled_back", step, "note", f"the run was rolled back to step {restored}")

    def _forget(self, step: int) -> None:
        self._watchdog.rewind(step)
        self._raised.clear()

    def _notes(self) -> list[Verdict]:
        """Each row of the fixed table is noted at its first breach only."""
        run, notes = self._watchdog.view, []
        # The rows look only at whole checks, and a long run needs only some of those. An odd
        # stride meets the end of a check however the signals are aligned.
        count = run.history.since_rewind
        if count > _ALL_CHECKS and count % (16 * run.config.table.check_steps + 1):
            return []
        for row in self._rows[:]:
            if verdict := row.detect(run):
                self._rows.remove(row)
                # A row may share its name with a detector, whose alarm means far more.
                name = f"table_{verdict.rule}" if RULES[verdict.rule].detector else verdict.rule
                notes.append(
                    replace(verdict, rule=name, seen=verdict.seen + FIXED, onset_step=None)
                )
        return notes
