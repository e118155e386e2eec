"""Every rule. A new one is a `Rule` in a file of this package, and a line here."""

from autotune.watchdog.rules import (
    collapse,
    critic,
    failures,
    kl,
    reward,
    signs,
    text,
    validation,
)
from autotune.watchdog.rules.base import Rule

# A detector sees the verdicts of those above it, and of two rows the graver comes first.
_IN_ORDER = (
    failures.NON_FINITE,
    *signs.SIGNS,
    text.DEGENERATE_TEXT,
    kl.CRITICAL,
    *collapse.FALLS,
    failures.STALLED,
    reward.VARIANCE,
    *validation.SETBACKS,
    failures.NOT_A_NUMBER,
    critic.DIVERGED,
    *kl.BANDS,
    text.ENTROPY_LOW,
    reward.FLAT,
    critic.UNFIT,
    Rule("over_optimisation", after_update=True, title="over-optimisation"),
    Rule("step_guard", title="update size"),
    Rule("step_room", title="room for a higher learning rate"),
    Rule("auto_lr", title="automatic learning rate"),
    Rule("kl_relaxed", title="KL back in range"),
    Rule("user_set", title="your change"),
    Rule("user_stop", title="your request to stop"),
    Rule("user_try", title="your chosen trial"),
    Rule("notify", title="notification"),
    Rule("slow_path", title="slower fallback"),
)
RULES = {rule.name: rule for rule in _IN_ORDER}
assert len(RULES) == len(_IN_ORDER), "two rules share a name"


def rule_named(name: str) -> Rule:
    """An incident with nothing special about it, such as a failed notification, has no record."""
    return RULES.get(name) or Rule(name)


def title_of(name: str) -> str:
    """An incident's rule in plain words."""
    words = ("KL" if word == "kl" else word for word in name.split("_"))
    return rule_named(name).title or " ".join(words)
