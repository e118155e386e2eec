"""A critic that predicts badly, or has diverged."""

import math

from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.verdict import Verdict, apart
from autotune.watchdog.view import PAST_CHECKS, RunView
from trainer.knobs import FALLBACK


def unfit(run: RunView) -> Verdict | None:
    loss, table = run.checked("value_loss"), run.config.table
    if loss is None or not run.warmed_up:
        return None
    if loss > table.value_loss:
        seen = "value loss was {}, above {}".format(*apart(loss, table.value_loss))
        return run.breach("critic_unfit", seen, value_loss=loss)
    explained = run.history["explained_variance"].mean(table.check_steps)
    if explained is None or explained >= table.explained_variance:
        return None
    seen = "explained variance was {}, below {}".format(*apart(explained, table.explained_variance))
    return run.breach("critic_unfit", seen, explained_variance=explained)


def diverged(run: RunView) -> Verdict | None:
    history, table, latest = run.history, run.config.table, run.history.latest.value_loss
    if latest is not None and not math.isfinite(latest):
        return run.breach("critic_diverged", "value loss is not finite", value_loss=latest)
    if run.checked("value_loss") is None:
        return None
    # The lower of the last two, so that neither one spike nor a loss on its way down counts.
    loss, span = min(history["value_loss"].last(2)), PAST_CHECKS * table.check_steps
    lowest = min(history["value_loss"].last(span))
    # A critic that predicts a constant loses about the reward's variance, and that is no fault.
    ordinary = max(history["reward_variance"].last(span), default=table.value_loss)
    if loss <= table.critic_diverged_factor * max(lowest, ordinary):
        return None
    seen = f"the critic diverged: its loss grew from {lowest:.3g} to {loss:.3g}"
    onset = run.check_onset("value_loss")
    return run.breach("critic_diverged", seen, onset, value_loss=loss, lowest=lowest)


UNFIT = Rule("critic_unfit", row=Check(unfit, ("value_loss",)))
DIVERGED = Rule(
    "critic_diverged",
    row=Check(diverged, ("value_loss",)),
    remedy=lambda *_: {"algorithm": FALLBACK},
)
