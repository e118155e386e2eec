"""Faults of the job, and not of the policy: stray NaNs, and a host that fills up."""

from itertools import pairwise

from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

_DRIVING = {
    "grad_norm": "the gradient norm",
    "critic_grad_norm": "the critic's gradient norm",
    "reward": "the reward",
    "kl": "KL",
    "summed_kl": "KL",
    "update_kl": "update KL",
    "entropy": "entropy",
    "summed_entropy": "entropy",
    "lr": "the learning rate",
    "kl_coef": "the KL coefficient",
}
_HABIT, _QUIET_RECORDS = 3, 10
_FEWEST_RECORDS, _SPAN = 12, 64


def not_a_number(run: RunView) -> Verdict | None:
    """One NaN passes with the next number. A habit of them stands for a while after the last."""
    history, old = run.history, run.standing.get("not_a_number")
    names = [name for name in history.not_finite if name in _DRIVING]
    if "non_finite" in run.standing:
        return None
    if not names:
        if old is None or old.evidence["records"] < _HABIT:
            return None
        return old if history.since_rewind - old.evidence["last"] <= _QUIET_RECORDS else None
    onset, streak = history.not_finite[names[0]]
    records = max(streak, old.evidence["records"] + 1 if old else 0)
    what = " and ".join(dict.fromkeys(_DRIVING[name] for name in names))
    when = f"in {records:.0f} records" if records > 1 else f"at step {onset}"
    if streak > 1 and not history[names[0]]:
        when = "in every record"
    seen = f"{what} {'were' if ' and ' in what else 'was'} NaN or infinite {when}"
    return run.verdict(
        "not_a_number", "warning", seen, onset, records=records, last=history.since_rewind
    )


def host_memory_growing(run: RunView) -> Verdict | None:
    track = run.history["host_memory_gb"]
    values = track.last(_SPAN)
    if len(values) < _FEWEST_RECORDS or values[-1] < 1.1 * values[0]:
        return None
    # Caches fill early and then hold. A leak adds as much in each quarter as in the last.
    marks = [values[quarter * (len(values) - 1) // 4] for quarter in range(5)]
    rises = sum(after > before for before, after in pairwise(values)) / (len(values) - 1)
    if rises < 0.7 or min(b - a for a, b in pairwise(marks)) < (marks[-1] - marks[0]) / 10:
        return None
    steps = track.steps[-len(values) :]
    pace = (values[-1] - values[0]) / max(steps[-1] - steps[0], 1)
    seen = (
        f"the host's memory grew {'at every step' if rises == 1 else 'steadily'}, from "
        f"{track.first:.4g} to {values[-1]:.4g} GB, by {pace:.2g} GB a step"
    )
    return run.verdict("host_memory_growing", "warning", seen, steps[0], gb_per_step=pace)


SETUP_FAULTS = (
    Rule(
        "not_a_number",
        Check(not_a_number, tuple(_DRIVING)),
        cause=Cause(
            "A number that drives learning could not be computed",
            check="An update with a NaN in it is skipped, or ruins the weights. Train in bf16 "
            "rather than fp16, and look for a response with no scored tokens (an empty one, or "
            "one that is masked for being cut off) and for a reward that returns NaN.",
        ),
        logs_only=True,
    ),
    Rule(
        "host_memory_growing",
        Check(host_memory_growing, ("host_memory_gb",)),
        cause=Cause(
            "Something leaks memory on the host, which no GPU setting changes",
            check="Watch which process grows: the reward function and its subprocesses, the data "
            "loader's workers and the rollout engine are the usual ones. Until it is found, save "
            "often and restart the job before the host is full.",
        ),
        logs_only=True,
    ),
)
