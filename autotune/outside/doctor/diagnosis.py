"""What the doctor concludes from a log."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from autotune.outside.doctor.assessment import Health, assess, best_stretch
from autotune.outside.logs.records import Recorder
from autotune.process.redaction import hide
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.signals import Signals

OnRecord = Callable[[Signals], None] | None


class Diagnosis:
    def __init__(self, read: Iterable[Signals], log: Recorder, on_record: OnRecord = None) -> None:
        """Replays the records through the watchdog. Reading them fills `log`."""
        self._watchdog = Watchdog(WatchdogConfig(), rules=RULES.values(), patient=True)
        self._raised: dict[str, Verdict] = {}
        """The newest of each trouble since the weights were last replaced."""
        self.findings: list[Verdict] = []
        self.first_step: int | None = None
        self.last_step: int | None = None
        for signals in read:
            self._observe(signals)
            if on_record:
                on_record(signals)

        self.format, self.records = log.format or "unknown", log.records
        self.keys, self.logged_keys, self.settings = log.keys.used(), log.keys.seen, log.settings
        self.history = self._watchdog.history
        self.problems, self.notices = log.problems, log.all_notices()

        self.ended, crash = log.ending.ended, log.ending.failure
        on_purpose = self.ended == "interrupted" and self.records
        self.failure = replace(crash, quote=hide(crash.quote)) if crash and not on_purpose else None

        verdict, grounds, self.warnings = assess(self._watchdog.view, [*self._raised.values()])
        self.verdict: Health = "degraded" if log.problems and not grounds else verdict
        self.grounds, self.trouble = grounds, next(iter(grounds), None)
        """The trouble is the finding that decides the verdict. The other grounds bear it out."""

        rewards, end = self.history["reward"], (self.last_step or 0) + 1
        onset = (grounds[0].onset_step or grounds[0].step) if grounds else end
        steps = rewards.steps or self.history["policy_loss"].steps
        self.last_good_step = max((step for step in steps if step < onset), default=None)
        # Validation measures the weights after its step, but a reward those from before it.
        harms = ((v.onset_step or v.step) - 2 + RULES[v.rule].after_update for v in grounds)
        until = min(*harms, (self.last_good_step or 0) if steps else end) if grounds else end
        self.best_stretch = best_stretch(rewards, self.findings, until) if grounds else None
        self.newest_sound_step = self.best_stretch.last if self.best_stretch else until
        """The last step after which the weights were still sound."""
        self.checkpoint = log.checkpoints.latest(self.newest_sound_step)

    @property
    def sound(self) -> bool:
        return self.verdict == "healthy" and self.failure is None

    @property
    def resumable(self) -> bool:
        """Whether the way on is from a checkpoint, if there is one."""
        return not self.sound and self.verdict != "stalled" and self.records > 0

    def _observe(self, signals: Signals) -> None:
        """Nothing that comes later changes a finding."""
        step = signals.step
        if self.last_step is None:
            self.first_step = step
        elif step < self.last_step:
            seen = (
                f"the job went back from step {self.last_step}, and what it undid no longer counts"
            )
            self.findings.append(Verdict("resumed", step, "note", seen))
            self._watchdog.rewind(step - 1)
            self._raised.clear()
        self.last_step = step
        verdicts = self._watchdog.observe(signals)
        self._raised.update((verdict.rule, verdict) for verdict in verdicts)
        self.findings += verdicts
        fallen = self._raised.get("collapse")
        if fallen and self._watchdog.standing.keys().isdisjoint(("collapse", "reward_falling")):
            seen = f"reward has come back from the fall that began at step {fallen.onset_step}"
            self.findings.append(Verdict("recovered", step, "note", seen))
            del self._raised["collapse"]
