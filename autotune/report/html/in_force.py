"""Settings as the curves show them, which a schedule or a controller may have moved as well."""

import math
import re
from collections.abc import Mapping, Sequence

from autotune.report import text
from autotune.report.answer.sentences import settings_table
from autotune.report.html.curves import Curve
from autotune.store.run_records import Incident, Value
from autotune.store.study_records import TrialRecord, is_number


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(text.setting, (min(values), max(values)))))


def settings_in_force(
    trial: TrialRecord, settings: Mapping[str, Value], curves: Mapping[str, Curve]
) -> dict[str, list[str]]:
    """Each swept or moved key's value, and then what became of it."""
    rows = {
        key: [sampled, f"settled at {settled}"] if settled else [sampled]
        for key, sampled, settled in settings_table(trial, settings)
    }
    coefficient = "kl.coef" if settings.get("kl.loss_coef") is None else "kl.loss_coef"
    for key, signal in (("actor.lr", "lr"), (coefficient, "kl_coef")):
        values = curves[signal].values if signal in curves else []
        # Another trainer reads only the keys that its command is given.
        if not values or (settings.get("command") and key not in rows):
            continue
        row = rows.get(key, [text.setting(settings.get(key))])
        settled = trial.settled.get(key) if signal == "lr" else None
        if is_number(settled) and not min(values) <= float(f"{settled:.6g}") <= max(values):
            del row[1:]
        if span(values) != row[0]:
            rows[key] = [*row, f"in force {span(values)}"]
    return rows


def message_in_force(incident: Incident, rates: Mapping[int, float]) -> str:
    """Older folders quote the learning rate's setting, not the rate that was in force."""
    quoted = incident.knobs_before.get("lr"), incident.knobs_after.get("lr")
    taken = [rates[step] for step in (incident.step, incident.step + 1) if step in rates]
    pairs = zip(quoted, taken, strict=False)
    if all(not is_number(said) or math.isclose(said, rate, rel_tol=1e-3) for said, rate in pairs):
        return incident.message
    words = f"'s setting (in force: {', then '.join(map(text.setting, taken))})"
    return re.sub(r"(?<=learning rate) from \S+ to \S*\d", words, incident.message)
