"""Runs the rules on one record at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from autotune.watchdog.detectors.config import DetectorConfig
from autotune.watchdog.detectors.registry import DETECTORS
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict
from trainer.signals import Signals

Rule = Callable[[History], Verdict | None]


class Watchdog:
    """Whatever it says at a step depends only on the records up to that step.

    Every verdict of `rules` is passed on. A detector's is passed on when its trouble begins or
    grows more severe, and stays in `standing` for as long as the trouble lasts.
    """

    def __init__(self, detectors: DetectorConfig | None, rules: Sequence[Rule] = ()) -> None:
        self.history = History()
        self.standing: dict[str, Verdict] = {}
        self._config = detectors
        self._rules = rules

    def observe(self, signals: Signals) -> list[Verdict]:
        self.history.append(signals)
        verdicts = [verdict for rule in self._rules if (verdict := rule(self.history))]
        if self._config is not None:
            before = self.standing
            found = (detect(self.history, self._config) for detect in DETECTORS)
            self.standing = {verdict.rule: verdict for verdict in found if verdict}
            verdicts += [verdict for rule, verdict in self.standing.items() if rule not in before]
        return verdicts

    def rewind(self, step: int) -> None:
        """Forget the records after `step`, whose state a rollback has just restored."""
        self.history.rewind(step)
        self.standing = {}

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.load_state_dict(state["history"])
