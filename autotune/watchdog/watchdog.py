"""Runs the rules on one record at a time."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from autotune.watchdog.change import FEW, RECENT, Change
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView
from trainer.signals import Signals

_LIVE_RULES = tuple(rule for rule in RULES.values() if not rule.logs_only)
_STRIDE_RECORDS, _LONGEST_STRIDE = 256, 64
"""For speed, a long run is looked at one record less often for each so many, up to a limit."""


class Watchdog:
    """Whatever it says at a step depends only on the records up to that step.

    Every verdict of the table's rows is passed on. A detector's is passed on when its trouble
    begins or grows into an alarm, and stays in `standing` for as long as the trouble lasts.
    """

    def __init__(
        self,
        config: WatchdogConfig,
        *,
        detectors: bool = True,
        table: bool = False,
        rules: Collection[Rule] = _LIVE_RULES,
        patient: bool = False,
    ) -> None:
        self.history = History()
        self.standing: dict[str, Verdict] = {}
        self.view = RunView(self.history, config, self.standing, {}, patient)
        self._rows = {rule.row: None for rule in rules if rule.row and table}
        self._detectors: dict[Check, list[str]] = {}
        for rule in rules:
            if rule.detector and detectors:
                self._detectors.setdefault(rule.detector, []).append(rule.name)
        self._needed = {name for check in (*self._rows, *self._detectors) for name in check.needs}
        self._last_seen: dict[str, int] = {}

    def observe(self, signals: Signals) -> list[Verdict]:
        self.history.append(signals)
        due = self._detectors and self._due(signals)
        if not (self._rows or due):
            return []
        measured = {name for name in self._needed if getattr(signals, name) is not None}
        rows = [row for row in self._rows if not measured.isdisjoint(row.needs)]
        breaches = [verdict for row in rows if (verdict := row.detect(self.view))]
        return breaches + self._detect(measured) if due else breaches

    def rewind(self, step: int) -> None:
        """Forget the records after `step`, whose state a rollback has just restored."""
        self.history.rewind(step)
        self.standing.clear()
        self.view.changes.clear()
        self._last_seen = {}

    def forget_rewards(self) -> None:
        """Take in a change of the reward itself. A trouble that is real will be seen again."""
        self.history.forget_rewards()
        self.standing.clear()
        self.view.changes.clear()

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.state_dict(),
            "standing": {name: asdict(verdict) for name, verdict in self.standing.items()},
            "changes": {key: list(change) for key, change in self.view.changes.items()},
            "last_seen": dict(self._last_seen),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.load_state_dict(state["history"])
        saved = state["standing"]
        if isinstance(saved, list):  # The first release kept a place for each detector.
            saved = {fields["rule"]: fields for fields in saved if fields}
        self.standing.clear()
        for names in self._detectors.values():
            self.standing.update({name: Verdict(**saved[name]) for name in names if name in saved})
        self.view.changes.clear()
        self.view.changes.update({key: Change(*c) for key, c in state.get("changes", {}).items()})
        self._last_seen = dict(state["last_seen"])

    def _due(self, signals: Signals) -> bool:
        """A long run is looked at only every few records, and whenever its reward sets a low."""
        count = self.history.since_rewind
        if count % min(1 + count // _STRIDE_RECORDS, _LONGEST_STRIDE) == 0:
            return True
        rewards = self.history["reward"].values
        if rewards and max(rewards[-2:]) < min(rewards[-RECENT:-FEW], default=0):
            return True
        rare = signals.score is not None or signals.monitor_score is not None
        return rare or bool(self.history.not_finite)

    def _detect(self, measured: set[str]) -> list[Verdict]:
        history, standing, news = self.history, self.standing, []
        for check, names in self._detectors.items():
            if measured.isdisjoint(check.needs):
                continue
            verdict = check.detect(self.view)
            old = [standing.pop(name) for name in names if name in standing]
            if verdict:
                if self._is_news(verdict, *old):
                    news.append(verdict)
                standing[verdict.rule] = verdict
                self._last_seen[verdict.rule] = history.since_rewind
        return news

    def _is_news(self, verdict: Verdict, old: Verdict | None = None) -> bool:
        if old is not None and old.severity == "alarm":
            return False
        if verdict.severity == "alarm":
            return True
        if old is not None and old.rule == verdict.rule:
            return False
        # A warning that passes and soon comes back is the same trouble.
        last = self._last_seen.get(verdict.rule)
        return last is None or self.history.since_rewind - last > RECENT
