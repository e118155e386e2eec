"""What to change, and how to resume, in the words of the trainer that wrote the log."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.outside.doctor.causes import likely_cause
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.logs.key_table import key_words
from autotune.outside.logs.log_format import LoggedCheckpoint, Resume, TrainerLog, number
from autotune.outside.logs.settings import last_name
from autotune.outside.logs.trainers import TRAINERS
from autotune.watchdog.rules.base import Cure

_LR_CUT, _KL_RAISE, _LEAST_KL = 3, 4, 0.01
_SCHEDULES = ("lr_scheduler_type", "warmup_style", "lr_decay_style")
_SETTING = re.compile(r"([\w.-]+)[= ](\S+)")
_SCALED = re.compile(r"([\w.-]+)([= ])<(half|twice)>")
_REASONS = {
    "lr": ("The learning rate", "Smaller steps are less likely to leave a good policy"),
    "kl": ("The KL coefficient", "A larger one holds the policy nearer to the reference model"),
    "length": ("The length limit", "A response that is cut off cannot earn its reward"),
    "entropy_off": ("The entropy bonus", "Any bonus pays for still more randomness"),
    "entropy_on": ("The entropy bonus", "A bonus keeps the policy exploring"),
    "estimator": ("The KL estimator", "k3 is never negative, so it cannot pay for drift"),
    "correction": ("The importance correction", "It makes up for the engine's other probabilities"),
    "memory": ("The memory setting", "Less is then held on the device at once"),
}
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
    reasons: list[str]
    """For each remedy among the changes, the old value and why to change it."""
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
    changes, reasons = [], []
    for remedy in cause.remedies:
        lines = settings.get(remedy.partition("_")[0], "").splitlines()
        old = _old(remedy, lines[-1], diagnosis) if lines else None
        new = _new(remedy, number(old), trainer.name, diagnosis)
        made = [_sized(line.format(new), printed) for line in lines]
        if made := [line for line in made if not _is_in_force(line, printed)]:
            what, why = _REASONS[remedy]
            changes += made
            reasons.append(f"{what} {f'was {old}' if old else 'is not in the log'}. {why}.")
    if trainer is _OURS and diagnosis.trouble and diagnosis.verdict != "stalled":
        changes.append("watchdog.mode=auto")
        reasons.append("With the watchdog on, a run goes back to its better model by itself.")
    resume, remarks = [], [cause.check]
    if diagnosis.resumable and diagnosis.newest_sound_step >= 1:
        new_lr = "lr" in cause.remedies
        resume = resume_lines(trainer.resume, diagnosis.checkpoint, new_lr=new_lr)
        remarks.append(trainer.resume.remark if new_lr else "")
    return Advice(cause.text, changes, reasons, resume, list(filter(None, remarks)))


def resume_lines(how: Resume, checkpoint: LoggedCheckpoint | None, *, new_lr: bool) -> list[str]:
    step = checkpoint.step if checkpoint else "<N>"
    path = (checkpoint and checkpoint.path) or how.folder.format(step=step)
    names = {"step": step, "path": path, "quoted": shlex.quote(path), "copy": f"{path}-restart"}
    return (how.with_new_lr if new_lr else how.as_it_was).format(**names).splitlines()


def _trainer(log_format: str, keys: set[str]) -> TrainerLog:
    for trainer in (*TRAINERS, _OURS):
        known = any(keys.issuperset(map(key_words, some.split())) for some in trainer.known_by)
        if known or log_format.startswith(trainer.name):
            return trainer
    return _OTHER


def _old(remedy: Cure, line: str, diagnosis: Diagnosis) -> str | None:
    """The value in force at the onset: as the metrics show it, or else as the job printed it."""
    onset = (diagnosis.trouble and diagnosis.trouble.onset_step) or math.inf
    if signal := {"lr": "lr", "kl": "kl_coef"}.get(remedy):
        track = diagnosis.history[signal]
        if measured := [v for v in track.between(0, onset)[-2:] or track.values[:1] if v]:
            return f"{measured[-1]:.3g}"
    schedules = {diagnosis.settings.get(name) for name in _SCHEDULES} - {None}
    # A printed learning rate is the peak of a schedule, which may be far above what was in force.
    name = _SETTING.match(line) if remedy != "lr" or schedules == {"constant"} else None
    printed = diagnosis.settings.get(last_name(name[1])) if name else None
    longest = max(diagnosis.history["response_tokens"].last(32), default=0)
    at_limit = remedy == "length" and longest and longest % 1 == 0
    if remedy == "kl" and diagnosis.history["kl_coef"]:
        return printed or "0"  # verl's console rounds a small one to 0.
    return printed or (f"{longest:.0f}" if at_limit else None)


def _new(remedy: Cure, old: float | None, trainer: str, diagnosis: Diagnosis) -> str:
    if remedy == "lr":
        return f"{old / _LR_CUT:.2g}" if old else "<a third of the one in force at the onset>"
    if remedy == "kl":
        # These trainers log KL whenever they penalise it.
        logged = diagnosis.history["kl"] or diagnosis.history["summed_kl"]
        if old is None and (logged or trainer not in ("verl", "trl", "autotune")):
            return f"<{_KL_RAISE} times the old one, and at least {_LEAST_KL}>"
        return f"{max(_KL_RAISE * (old or 0), _LEAST_KL):.2g}"
    if remedy == "length":
        return f"{2 * old:.0f}" if old else "<twice the old one>"
    return "0" if remedy == "entropy_off" else f"{max(0.001, 2 * (old or 0)):.2g}"


def _sized(line: str, printed: Mapping[str, str]) -> str:
    def scaled(found: re.Match[str]) -> str:
        size = int(text) if (text := printed.get(last_name(found[1]), "")).isdecimal() else 0
        new = max(1, size // 2) if found[3] == "half" else 2 * size
        return f"{found[1]}{found[2]}{new}" if size else found[0]

    return _SCALED.sub(scaled, line)


def _is_in_force(line: str, printed: Mapping[str, str]) -> bool:
    """Whether the job already ran with the first setting in `line`."""
    if not (setting := _SETTING.match(line)):
        return False
    old, new = printed.get(last_name(setting[1])), setting[2].lower()
    return old == new or (number(new) is not None and number(new) == number(old))
