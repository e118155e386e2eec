"""Runs the rules on one record at a time."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from autotune.watchdog.detectors.config import DetectorConfig
from autotune.watchdog.detectors.registry import DETECTORS
from autotune.watchdog.detectors.scene import Scene
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict
from trainer.signals import Signals

Rule = Callable[[History], Verdict | None]

_NEEDED = frozenset(name for _, needs in DETECTORS for name in needs)
_QUIET_RECORDS = 30
"""A warning that passes and comes back within this many records is the same trouble."""
_STRIDE_RECORDS, _LONGEST_STRIDE, _LOW_RECORDS = 512, 16, 48


class Watchdog:
    """Whatever it says at a step depends only on the records up to that step.

    Every verdict of `rules` is passed on. A detector's is passed on when its trouble begins or
    grows into an alarm, and stays in `standing` for as long as the trouble lasts.
    """

    def __init__(self, detectors: DetectorConfig | None, rules: Sequence[Rule] = ()) -> None:
        self.history = History()
        self.standing: dict[str, Verdict] = {}
        self._config = detectors
        self._rules = rules
        self._speaking: list[str | None] = [None] * len(DETECTORS)
        self._last_seen: dict[str, int] = {}

    def observe(self, signals: Signals) -> list[Verdict]:
        self.history.append(signals)
        verdicts = [v for rule in self._rules if (v := rule(self.history))] if self._rules else []
        if self._config is not None and self._due(signals):
            verdicts += self._detect(Scene(self.history, self._config, self.standing))
        return verdicts

    def rewind(self, step: int) -> None:
        """Forget the records after `step`, whose state a rollback has just restored."""
        self.history.rewind(step)
        self.standing = {}
        self._speaking = [None] * len(DETECTORS)
        self._last_seen = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.state_dict(),
            "standing": [asdict(self.standing[rule]) if rule else None for rule in self._speaking],
            "last_seen": dict(self._last_seen),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.load_state_dict(state["history"])
        self._speaking = [fields and fields["rule"] for fields in state["standing"]]
        self.standing = {old["rule"]: Verdict(**old) for old in state["standing"] if old}
        self._last_seen = dict(state["last_seen"])

    def _due(self, signals: Signals) -> bool:
        """A long run is looked at only every few records, and whenever its reward sets a low."""
        count = self.history.since_rewind
        if count % min(1 + count // _STRIDE_RECORDS, _LONGEST_STRIDE) == 0:
            return True
        rewards = self.history["reward"].values
        if rewards and rewards[-1] < min(rewards[-_LOW_RECORDS:-1], default=0):
            return True
        rare = signals.score is not None or signals.monitor_score is not None
        return rare or bool(self.history.not_finite)

    def _detect(self, scene: Scene) -> list[Verdict]:
        history, news = self.history, []
        rewards = history["reward"]
        if rewards and rewards.steps[-1] == history.latest.step:
            history.peaks.update(history.latest.step, rewards.values)
        measured = {name for name in _NEEDED if getattr(history.latest, name) is not None}
        for index, (detect, needs) in enumerate(DETECTORS):
            if measured.isdisjoint(needs):
                continue
            verdict, rule = detect(scene), self._speaking[index]
            old = self.standing.pop(rule) if rule else None
            self._speaking[index] = verdict.rule if verdict else None
            if verdict:
                if self._is_news(verdict, old):
                    news.append(verdict)
                self.standing[verdict.rule] = verdict
                self._last_seen[verdict.rule] = history.since_rewind
        return news

    def _is_news(self, verdict: Verdict, old: Verdict | None) -> bool:
        if old is not None and old.severity == "alarm":
            return False
        if verdict.severity == "alarm":
            return True
        if old is not None and old.rule == verdict.rule:
            return False
        last = self._last_seen.get(verdict.rule)
        return last is None or self.history.since_rewind - last > _QUIET_RECORDS
