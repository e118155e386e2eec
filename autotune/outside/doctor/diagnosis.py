"""What the doctor concludes from a log."""

from dataclasses import replace

from autotune.outside.doctor.assessment import Health, assess, best_stretch
from autotune.outside.doctor.replay import Replay
from autotune.outside.logs.records import Recorder
from autotune.process.redaction import hide
from autotune.watchdog.rules import RULES


class Diagnosis:
    def __init__(self, replay: Replay, log: Recorder) -> None:
        self.format, self.records = log.format or "unknown", log.records
        self.first_step, self.last_step = replay.first_step, replay.last_step
        self.keys, self.logged_keys, self.settings = log.keys.used(), log.keys.seen, log.settings
        self.history, self.findings = replay.watchdog.history, replay.findings
        self.problems, self.notices = log.problems, log.all_notices()

        self.ended, crash = log.ending.ended, log.ending.failure
        on_purpose = self.ended == "interrupted" and self.records
        self.failure = replace(crash, quote=hide(crash.quote)) if crash and not on_purpose else None

        verdict, grounds, self.warnings = assess(replay.watchdog.view, [*replay.raised.values()])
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
