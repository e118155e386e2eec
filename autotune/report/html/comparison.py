"""The tables that put several studies or runs side by side."""

from collections.abc import Sequence

from autotune.report import text
from autotune.report.html.sides import Side
from autotune.report.in_force import span
from autotune.report.overview import outcome

Rows = dict[str, list[str]]


def side_by_side(sides: Sequence[Side]) -> dict[str, Rows]:
    swept = (key for side in sides if (m := side.overview.manifest) for key in m.parameters)
    searched = {key: [_search(side, key) for side in sides] for key in swept}
    settings = _rows([side.settings for side in sides]).items()
    return {
        "figures": _rows([_figures(side) for side in sides]),
        "searched": searched,
        "differences": {k: row for k, row in settings if len(set(row)) > 1 and k not in searched},
    }


def _rows(columns: Sequence[dict[str, str]]) -> Rows:
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = {label: [column.get(label, text.MISSING) for column in columns] for label in labels}
    return {label: row for label, row in rows.items() if set(row) != {text.MISSING}}


def _search(side: Side, key: str) -> str:
    overview, value = side.overview, side.settings.get(key, "null")
    if not overview.manifest or not (searched := overview.manifest.parameters.get(key)):
        return f"not searched\n{value}"
    said = text.searched(searched)
    return f"{said}\nbest: {text.setting(side.trial.params.get(key))}" if overview.best else said


def _figures(side: Side) -> dict[str, str]:
    trial, rerun, start = side.trial, side.rerun, side.trial.initial_test_score
    run = side.overview.run(trial)
    result, rates = run.read_result(), run.read_curves(["lr"])
    named = result.named if result else {}
    numbers = {
        "Starting model's test score": start,
        "Training reward" if result and not result.validated else "Validation score": trial.score,
        **{name: value for name, value in named.items() if not name.startswith("error/")},
    }
    seeds = f"\nmean on {text.count(len(rerun.seeds), 'fresh seed')}" if rerun else ""
    interval = map(text.figure, rerun.interval or ()) if rerun else ()
    return {
        "Shown": f"{side.overview.label(trial)}, {outcome(trial)}",
        "Test score": text.figure(side.score) + seeds,
        "Its standard error": text.figure(
            result.test_score_error if result and not rerun else None
        ),
        "Its 95% interval over seeds": " to ".join(interval) or text.MISSING,
        "Gain": text.gain(None if start is None or side.score is None else side.score - start),
        **{label: text.figure(value) for label, value in numbers.items()},
        "KL": text.kl(trial.kl),
        "Forgetting": text.figure(trial.forgetting),
        "Learning rate in force": span(rates["lr"][1]) if rates else text.MISSING,
        "Steps": str(trial.steps or text.MISSING),
        "Interventions": str(trial.interventions),
    }
