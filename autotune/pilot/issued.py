"""What the pilot has done and said so far, so that it neither loses nor repeats any of it."""

from autotune.pilot.actions import Action
from autotune.pilot.state import Stateful
from trainer.knobs import Knobs

_NOTE_AGAIN_STEPS = 100
"""A breach that lasts is noted again after this long, not at every check."""


class Issued(Stateful):
    configured: Knobs | None = None
    """The knobs without the pilot."""
    touched: list[str] = []
    """Knobs that were changed on purpose, and so must survive a restore."""
    interventions: int = 0
    noted: dict[str, int] = {}
    """The last step at which each rule left a note."""

    def only_noted(self, action: Action) -> Action | None:
        """What is left of an action when the watchdog only observes."""
        incident = action.incident
        if action.kind == "note":
            return action
        # Nothing was cured, so the same action would be called for at every step.
        if not self.is_news(f"{incident.rule} {action.kind}", incident.step):
            return None
        update = {
            "action": "note",
            "would": action.kind,
            "message": f"Not done, since the watchdog only observes: {incident.message}",
            "restored_to": None,
            "knobs_after": incident.knobs_before,
        }
        return Action(incident.model_copy(update=update))

    def is_news(self, key: str, step: int, again: int = _NOTE_AGAIN_STEPS) -> bool:
        last = self.noted.get(key)
        if last is not None and step - last < again:
            return False
        self.noted[key] = step
        return True
