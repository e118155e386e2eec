"""Text that has become repetitive, too certain, or the same whatever the prompt."""

from functools import partial

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.verdict import Verdict, apart
from autotune.watchdog.view import RunView
from trainer.knobs import Knobs

FAULTS = {"repetition": "repetitive", "diversity": "the same whatever the prompt"}
_DEGENERATE = 0.3
"""Text says nothing once this much more of it is repeated, or this share of its variety is left."""


def degenerate_text(run: RunView) -> Verdict | None:
    healthy = run.history["healthy"]
    for name, fault in FAULTS.items():
        need = partial(_margin, name)
        change = run.change(name, run.history[name], need, rising=name == "repetition")
        # Right answers may be repetitive or alike, and a validation that saw them says so.
        if change and healthy.between(change.onset)[-1:] != [True]:
            return run.changed("degenerate_text", "alarm", f"the text is {fault}: {name}", change)
    return None


def is_degenerate(measure: str, start: float, now: float) -> bool:
    """Whether `repetition` or `diversity` has moved far enough from the starting model's."""
    return (now - start if measure == "repetition" else start - now) > _margin(measure, start)


def _margin(measure: str, start: float, _: float = 0) -> float:
    return _DEGENERATE if measure == "repetition" else (1 - _DEGENERATE) * start


def entropy_low(run: RunView) -> Verdict | None:
    entropy, table = run.checked("entropy"), run.config.table
    if entropy is None or entropy >= max(table.entropy_note, table.entropy_low):
        return None
    limit = table.entropy_low if entropy < table.entropy_low else table.entropy_note
    seen = "entropy was {}, below {}".format(*apart(entropy, limit))
    return run.breach("entropy_low", seen, entropy=entropy)


def _entropy_bonus(knobs: Knobs, config: WatchdogConfig, verdict: Verdict) -> dict[str, float]:
    if verdict.evidence["entropy"] >= config.table.entropy_low:
        return {}
    return {"entropy_coef": max(knobs.entropy_coef, config.table.entropy_coef)}


ENTROPY_LOW = Rule("entropy_low", row=Check(entropy_low, ("entropy",)), remedy=_entropy_bonus)
DEGENERATE_TEXT = Rule(
    "degenerate_text",
    Check(degenerate_text, tuple(FAULTS)),
    cause=Cause("The policy drifted into text that says nothing", ("lr", "kl")),
    ruins=True,
)
