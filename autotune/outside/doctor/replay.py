"""Replays a log through the watchdog, one record at a time."""

from collections import deque
from dataclasses import replace

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

FIXED = " (fixed table)"
"""Ends a finding that is only a breach of the monitoring table."""
MOST_FINDINGS, _ALL_CHECKS = 1000, 256


class Replay:
    def __init__(self) -> None:
        self.findings: list[Verdict] = []
        self.watchdog = Watchdog(WatchdogConfig(), rules=RULES.values(), patient=True)
        # Healthy runs often breach the table's row for a collapse, and its detector says more.
        noted = [rule for rule in RULES.values() if not (rule.detector and rule.ruins)]
        self._rows = list(dict.fromkeys(rule.row for rule in noted if rule.row))
        self.raised: dict[str, Verdict] = {}
        """The newest of each trouble since the weights were last replaced."""
        self._lineage: deque[tuple[int, int]] = deque(maxlen=100_000)
        self.first_step: int | None = None
        self.last_step: int | None = None

    def observe(self, signals: Signals) -> None:
        """Nothing that comes later changes a finding."""
        found, step, position = [], signals.step, signals.policy_step
        if self.last_step is None:
            self.first_step = step
        elif step < self.last_step:
            seen = (
                f"the job went back from step {self.last_step}, and what it undid no longer counts"
            )
            found.append(Verdict("resumed", step, "note", seen))
            self._forget(step - 1)
        attempt, self.last_step = step != self.last_step, step
        held = self._lineage[-1][0] if self._lineage else -1
        if position == held and attempt:
            return  # An attempt that was undone says nothing about the weights.
        verdicts = self.watchdog.observe(signals)
        self.raised.update((verdict.rule, verdict) for verdict in verdicts)
        found += verdicts + self._notes()
        fallen = self.raised.get("collapse")
        if fallen and self.watchdog.standing.keys().isdisjoint(("collapse", "reward_falling")):
            seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
            found.append(Verdict("recovered", step, "note", seen))
            del self.raised["collapse"]
        if position is not None and position < held:
            found.append(self._roll_back(step, position))
        elif position is not None and attempt:
            self._lineage.append((position, step))
        self.findings += found[: MOST_FINDINGS - len(self.findings)]

    def _roll_back(self, step: int, position: int) -> Verdict:
        while len(self._lineage) > 1 and self._lineage[-1][0] > position:
            self._lineage.pop()
        restored = self._lineage[-1][1]
        self._forget(restored)
        return Verdict("rolled_back", step, "note", f"the run was rolled back to step {restored}")

    def _forget(self, step: int) -> None:
        self.watchdog.rewind(step)
        self.raised.clear()

    def _notes(self) -> list[Verdict]:
        """Each row of the fixed table is noted at its first breach only."""
        run, notes = self.watchdog.view, []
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
