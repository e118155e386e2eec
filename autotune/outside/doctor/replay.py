"""Replays a log through the watchdog, one record at a time."""

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals


class Replay:
    def __init__(self) -> None:
        self.findings: list[Verdict] = []
        self.watchdog = Watchdog(WatchdogConfig(), rules=RULES.values(), patient=True)
        self.raised: dict[str, Verdict] = {}
        """The newest of each trouble since the weights were last replaced."""
        self.first_step: int | None = None
        self.last_step: int | None = None

    def observe(self, signals: Signals) -> None:
        """Nothing that comes later changes a finding."""
        step = signals.step
        if self.last_step is None:
            self.first_step = step
        elif step < self.last_step:
            seen = (
                f"the job went back from step {self.last_step}, and what it undid no longer counts"
            )
            self.findings.append(Verdict("resumed", step, "note", seen))
            self.watchdog.rewind(step - 1)
            self.raised.clear()
        self.last_step = step
        verdicts = self.watchdog.observe(signals)
        self.raised.update((verdict.rule, verdict) for verdict in verdicts)
        self.findings += verdicts
        fallen = self.raised.get("collapse")
        if fallen and self.watchdog.standing.keys().isdisjoint(("collapse", "reward_falling")):
            seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
            self.findings.append(Verdict("recovered", step, "note", seen))
            del self.raised["collapse"]
