"""Settings as the curves show them, which a schedule or a controller may have moved as well."""

import math
from collections.abc import Mapping, Sequence

from autotune.judge.ranking import YOURS
from autotune.report import text
from autotune.store.ranges import is_number
from autotune.store.run_records import Value
from autotune.store.study_records import TrialRecord

SIGNALS = ("lr", "kl_coef")


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(text.setting, (min(values), max(values)))))


def chosen_values(trial: TrialRecord) -> dict[str, Value]:
    """What sets a trial apart. A preset does more than its swept values show."""
    preset = {"preset": trial.baseline} if trial.baseline not in (None, YOURS) else {}
    return {**preset, **trial.params}


def settings_in_force(
    trial: TrialRecord,
    settings: Mapping[str, Value],
    series: Mapping[str, tuple[list[int], list[float]]],
) -> dict[str, list[str]]:
    """Each swept or moved key's value, and then what became of it."""
    rows = {key: [text.setting(value)] for key, value in chosen_values(trial).items()}
    for key, settled in trial.settled.items():
        if settled != (value := trial.params.get(key, settings.get(key))):
            rows[key] = [text.setting(value), f"settled at {text.setting(settled)}"]
    coefficient = "kl.coef" if settings.get("kl.loss_coef") is None else "kl.loss_coef"
    for key, signal in zip(("actor.lr", coefficient), SIGNALS, strict=True):
        values = list(filter(math.isfinite, series[signal][1])) if signal in series else []
        # Another trainer reads only the keys that its command is given.
        if not values or (settings.get("command") and key not in rows):
            continue
        row = rows.get(key, [text.setting(settings.get(key))])
        rate = trial.settled.get(key) if signal == "lr" else None
        if is_number(rate) and not min(values) <= rate <= max(values):
            del row[1:]
        if span(values) != row[0]:
            rows[key] = [*row, f"in force {span(values)}"]
    return rows
