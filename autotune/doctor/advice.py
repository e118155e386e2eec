"""What to change, and how to resume, in the words of the trainer that wrote the log."""

from dataclasses import dataclass

from autotune.doctor.causes import likely_cause
from autotune.doctor.diagnosis import Diagnosis
from autotune.integrations.log_format import TrainerLog
from autotune.integrations.logs import TRAINERS
from autotune.logs.key_table import key_words
from autotune.watchdog.rules.base import Cure

_LR_CUT, _KL_RAISE, _LEAST_KL = 3, 4, 0.01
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
    keys = {key_words(use.key) for use in diagnosis.keys}
    trainer = _trainer(diagnosis.format, keys)
    settings = dict(trainer.settings)
    for key, instead in trainer.settings_if_logged.items():
        settings |= instead if key_words(key) in keys else {}
    changes = []
    for remedy in cause.remedies:
        value = _value(remedy, trainer.name, diagnosis)
        setting = settings.get(remedy.partition("_")[0], "")
        changes += setting.format(value.strip("<>") if trainer is _OTHER else value).splitlines()
    if trainer is _OURS and diagnosis.trouble and diagnosis.verdict != "stalled":
        changes.append("watchdog.mode=auto")
    resume, remarks = trainer.resume(diagnosis.checkpoint, "lr" in cause.remedies)
    if diagnosis.verdict == "stalled" or not diagnosis.records:
        resume, remarks = [], []
    remarks = [cause.check, *remarks, *(trainer.remarks.get(r, "") for r in cause.remedies)]
    return Advice(cause.text, changes, resume, list(filter(None, remarks)))


def _trainer(log_format: str, keys: set[str]) -> TrainerLog:
    for trainer in (*TRAINERS, _OURS):
        known = any(keys.issuperset(map(key_words, some.split())) for some in trainer.known_by)
        if known or log_format.startswith(trainer.name):
            return trainer
    return _OTHER


def _value(remedy: Cure, trainer: str, diagnosis: Diagnosis) -> str:
    context = diagnosis.context
    if remedy == "lr":
        return f"{context.lr / _LR_CUT:.2g}" if context.lr else "<a third of the old one>"
    if remedy == "kl":
        if context.kl_coef is None and any(use.signal == "kl" for use in diagnosis.keys):
            return "<4 times the old one>"
        if context.kl_coef is None and trainer in ("other", "trl-ppo", "openrlhf"):
            return f"<4 times the old one, and at least {_LEAST_KL}>"
        return f"{max(_KL_RAISE * (context.kl_coef or 0), _LEAST_KL):.2g}"
    if remedy == "length":
        longest = context.longest_response
        return f"{2 * longest:.0f}" if longest and longest % 1 == 0 else "<twice the old one>"
    return "0" if remedy == "entropy_off" else "0.001"
