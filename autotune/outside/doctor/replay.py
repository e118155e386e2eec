"""Replays a log through the watchdog, one record at a time."""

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
        self.first_step: int | None = None
        self.last_step: int | None = None

    def observe(self, signals: Signals) -> None:
        """Nothing that comes later changes a finding."""
        found, step = [], signals.step
        if self.last_step is None:
            self.first_step = step
        elif step < self.last_step:
            seen = (
                f"the job went back from step {self.last_step}, and what it undid no longer counts"
            )
            found.append(Verdict("resumed", step, "note", seen))
            self.watchdog.rewind(step - 1)
            self.raised.clear()
        self.last_step = step
        verdicts = self.watchdog.observe(signals)
        self.raised.update((verdict.rule, verdict) for verdict in verdicts)
        found += verdicts + self._notes()
        fallen = self.raised.get("collapse")
        if fallen and self.watchdog.standing.keys().isdisjoint(("collapse", "reward_falling")):
            seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
            found.append(Verdict("recovered", step, "note", seen))
            del self.raised["collapse"]
        self.findings += found[: MOST_FINDINGS - len(self.findings)]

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
