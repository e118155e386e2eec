"""What to change, and how to resume, in the words of the trainer that wrote the log."""

import re
from dataclasses import dataclass

from autotune.outside.doctor.causes import likely_cause
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.logs.key_table import key_words
from autotune.outside.logs.log_format import TrainerLog, number
from autotune.outside.logs.settings import last_name
from autotune.outside.logs.trainers import TRAINERS
from autotune.watchdog.rules.base import Cure

_LR_CUT, _KL_RAISE, _LEAST_KL = 3, 4, 0.01
_SCHEDULES = ("lr_scheduler_type", "warmup_style", "lr_decay_style")
_SETTING = re.compile(r"([\w.-]+)[= ](\S+)$")
_SCALED = re.compile(r"([\w.-]+)([= ])<(half|twice)>")
_OURS = TrainerLog(
    "autotune",
    settings={
        "lr": "actor.lr={}",
        "kl": "kl.coef={}",
        "length": "rollout.max_response_tokens={}",
        "entropy": "actor.entropy_coef={}",
        "estimator": "kl.estimator=k3",
        "correction": "rollout.importance_cap=2",
        "memory": "model.gradient_checkpointing=true",
    },
)
_OTHER = TrainerLog(
    "other",
    settings={
        "lr": "learning rate: {}",
        "kl": "KL coefficient: {}",
        "length": "response length limit: {}",
        "entropy": "entropy bonus: {}",
        "estimator": "KL estimator: k3",
        "correction": "weight each token by its importance ratio to the rollout engine",
        "memory": "halve the micro-batch",
    },
)


@dataclass(frozen=True)
class Advice:
    cause: str
    changes: list[str]
    """Settings as the trainer takes them. `<…>` stands for a value that the log does not give."""
    resume: list[str]
    """Overrides or commands that go on from the checkpoint, so that the changes take effect."""
    remarks: list[str]


def advise(diagnosis: Diagnosis) -> Advice | None:
    cause = likely_cause(diagnosis)
    if cause is None:
        return None
    keys = set(map(key_words, diagnosis.logged_keys))
    trainer, printed = _trainer(diagnosis.format, keys), diagnosis.settings
    settings = dict(trainer.settings)
    for condition, instead in trainer.settings_if.items():
        name, _, value = condition.partition("=")
        settings |= (
            instead if (printed.get(name) == value if value else key_words(name) in keys) else {}
        )
    changes = []
    for remedy in cause.remedies:
        for line in settings.get(remedy.partition("_")[0], "").splitlines():
            changes += _change(line, remedy, trainer, diagnosis)
    if trainer is _OURS and diagnosis.trouble and diagnosis.verdict != "stalled":
        changes.append("watchdog.mode=auto")
    resume, remarks = trainer.resume(diagnosis.checkpoint, "lr" in cause.remedies)
    if not diagnosis.resumable or diagnosis.newest_sound_step < 1:
        resume, remarks = [], []
    remarks = [cause.check, *remarks, *(trainer.remarks.get(r, "") for r in cause.remedies)]
    return Advice(cause.text, changes, resume, list(filter(None, remarks)))


def _trainer(log_format: str, keys: set[str]) -> TrainerLog:
    for trainer in (*TRAINERS, _OURS):
        known = any(keys.issuperset(map(key_words, some.split())) for some in trainer.known_by)
        if known or log_format.startswith(trainer.name):
            return trainer
    return _OTHER


def _change(line: str, remedy: Cure, trainer: TrainerLog, diagnosis: Diagnosis) -> list[str]:
    """`line` with its new value; or nothing, if the job already ran with that."""
    printed, setting = diagnosis.settings, _SETTING.search(line)
    old = printed.get(last_name(setting[1])) if setting else None
    if setting and setting[2] == "{}" and trainer is not _OTHER:
        value = _value(remedy, number(old), trainer.name, diagnosis)
        if number(value) is not None and number(value) == number(old) and remedy != "lr":
            return []
        return [line.format(value)]
    if "{}" in line:
        return [line.format(_value(remedy, None, trainer.name, diagnosis).strip("<>"))]
    if setting and setting[2].lower() == old:
        return []

    def scaled(found: re.Match[str]) -> str:
        size = int(text) if (text := printed.get(last_name(found[1]), "")).isdecimal() else 0
        new = size // 2 if found[3] == "half" else 2 * size
        return f"{found[1]}{found[2]}{new}" if new else found[0]

    first = _SCALED.search(line)
    return [] if first and printed.get(last_name(first[1])) == "1" else [_SCALED.sub(scaled, line)]


def _value(remedy: Cure, printed: float | None, trainer: str, diagnosis: Diagnosis) -> str:
    """`printed` is the old value, if the job printed its settings."""
    context = diagnosis.context
    if remedy == "lr":
        # A printed rate is the peak of a schedule, which may be far above what was in force.
        schedules = {diagnosis.settings.get(name) for name in _SCHEDULES} - {None}
        lr = context.lr or (printed if schedules == {"constant"} else None)
        return f"{lr / _LR_CUT:.2g}" if lr else "<a third of the one in force at the onset>"
    if remedy == "kl":
        old = context.kl_coef or printed
        if old is None and any(use.signal in ("kl", "summed_kl") for use in diagnosis.keys):
            return "<4 times the old one>"
        if old is None and trainer not in ("verl", "trl", "autotune"):
            return f"<4 times the old one, and at least {_LEAST_KL}>"
        return f"{max(_KL_RAISE * (old or 0), _LEAST_KL):.2g}"
    if remedy == "length":
        longest = printed or context.longest_response
        return f"{2 * longest:.0f}" if longest and longest % 1 == 0 else "<twice the old one>"
    return "0" if remedy == "entropy_off" else f"{max(0.001, 2 * (printed or 0)):.2g}"
