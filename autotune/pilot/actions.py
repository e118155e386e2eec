"""What the pilot asks of a driver, and what a driver tells the pilot."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.store import run_records
from autotune.store.run_records import Incident, Value
from autotune.watchdog.verdict import Verdict
from trainer.config import TrainerConfig
from trainer.knobs import Knobs

Changes = Mapping[str, Any]
"""New values for fields of `Knobs`."""

_KNOBS = {
    "lr": ("actor.lr", "the learning rate"),
    "kl_coef": ("kl.coef", "the KL coefficient"),
    "kl_target": ("kl.target", "the target KL"),
    "kl_controller": ("kl.controller", "the KL controller"),
    "kl_estimator": ("kl.estimator", "the KL estimator"),
    "entropy_coef": ("actor.entropy_coef", "the entropy coefficient"),
    "epochs": ("actor.epochs", "the epochs a step"),
    "critic_lr": ("critic.lr", "the critic's learning rate"),
    "algorithm": ("algorithm", "the algorithm"),
    "reward_clip": ("reward.clip", "the reward clip"),
}
CONFIG_KEYS = {name: key for name, (key, _) in _KNOBS.items()}
"""The run-config key behind each knob."""


@dataclass(frozen=True)
class Abilities:
    """What a driver can do, besides taking notes and stopping."""

    knobs: frozenset[str] = frozenset()
    """The fields of `Knobs` that it can set."""
    rollback: bool = False
    undo: bool = False
    """Whether it holds a copy from before each step, and can retry on the same rollouts."""
    adjust: bool = True
    """False where knobs can change only together with a rollback, as on a restart."""
    compare: bool = False
    """Whether it can validate any of its policies on demand."""


@dataclass(frozen=True)
class Action:
    incident: Incident
    changes: Changes = field(default_factory=dict)
    routine: bool = False
    """It happens at every step, so the metrics are its record, and it is no intervention."""

    @property
    def kind(self) -> run_records.Action:
        return self.incident.action

    @property
    def restore_to(self) -> int | None:
        """For a rollback, the restore point to return to before `apply`."""
        return self.incident.restored_to

    def apply(self, knobs: Knobs) -> Knobs:
        return replace(knobs, **self.changes)

    def withheld(self) -> "Action":
        """What is left of it when the watchdog only observes."""
        update = {
            "action": "note",
            "would": self.kind,
            "message": f"Not done, since the watchdog only observes: {self.incident.message}",
            "restored_to": None,
            "knobs_after": self.incident.knobs_before,
        }
        return Action(self.incident.model_copy(update=update))

    def in_force(self, schedule: float) -> "Action":
        """With its incident's learning rates as the schedule lets them through."""
        before, after = self.incident.knobs_before, self.incident.knobs_after
        old, new = before.get("lr"), after.get("lr")
        if not (isinstance(old, float) and isinstance(new, float)):
            return self
        said = (_change_in_words("lr", old * share, new * share) for share in (1, schedule))
        update = {
            "message": self.incident.message.replace(next(said), next(said)),
            "knobs_before": before | {"lr": old * schedule},
            "knobs_after": after | {"lr": new * schedule},
        }
        return replace(self, incident=self.incident.model_copy(update=update))


def config_key(config: TrainerConfig, key: str) -> str:
    """A value of `CONFIG_KEYS`, or the key that takes its place with KL only in the loss."""
    if config.kl.placement != "loss":
        return key
    if key == "kl.coef" and config.kl.loss_coef is not None:
        return "kl.loss_coef"
    return "kl.loss_estimator" if key == "kl.estimator" else key


def act(
    verdict: Verdict,
    kind: run_records.Action,
    done: str,
    knobs: Knobs | None = None,
    changes: Changes | None = None,
    restore_to: int | None = None,
) -> Action:
    """An action whose incident reads "What was seen; what was done, and each knob's change."."""
    changes = changes or {}
    before = {name: getattr(knobs, name) for name in changes}
    clauses = [done] if done else []
    clauses += [_change_in_words(name, before[name], changes[name]) for name in changes]
    listed = " and ".join(filter(None, (", ".join(clauses[:-1]), *clauses[-1:])))
    text = f"{verdict.seen}; {listed}" if clauses else verdict.seen
    incident = Incident(
        step=verdict.step,
        rule=verdict.rule,
        action=kind,
        message=f"{text[0].upper()}{text[1:]}.",
        severity="alarm" if kind in ("rollback", "stop") else verdict.severity,
        onset_step=verdict.onset_step,
        restored_to=restore_to,
        evidence=dict(verdict.evidence),
        knobs_before={name: as_value(value) for name, value in before.items()},
        knobs_after={name: as_value(value) for name, value in changes.items()},
    )
    return Action(incident, changes)


def note(verdict: Verdict, remark: str = "") -> Action:
    return act(verdict, "note", remark)


def plain_note(rule: str, step: int, seen: str) -> Incident:
    """The record of something that no detector saw, and that changes nothing."""
    return note(Verdict(rule, step, "note", seen)).incident


def as_value(value: Value | tuple[float, float]) -> Value:
    return list(value) if isinstance(value, tuple) else value


def _change_in_words(name: str, old: object, new: object) -> str:
    verb = "changed"
    if isinstance(old, int | float) and isinstance(new, int | float):
        verb = "raised" if new > old else "lowered"
    return f"{verb} {_KNOBS[name][1]} from {_shown(old)} to {_shown(new)}"


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value).lower()
