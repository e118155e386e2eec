"""Several studies or runs side by side, each by its best trial."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.config import keys, paths
from autotune.report import text
from autotune.report.answer import answer_for
from autotune.report.answer.sentences import Answer, Fact
from autotune.report.configs import read_settings
from autotune.report.overview import Overview, outcome
from autotune.store.study_records import TrialRecord


@dataclass(frozen=True)
class SideBySide:
    names: list[str]
    answers: list[Answer]
    figures: dict[str, list[str]]
    settings: dict[str, list[str]]
    """Those that differ."""
    answer: Answer


def leading_trial(overview: Overview) -> TrialRecord | None:
    return min(overview.trials, key=overview.rank, default=None)


def side_by_side(overviews: Sequence[Overview]) -> SideBySide:
    names = _names(overviews)
    figures = _rows([_figures(overview) for overview in overviews])
    every = _rows([_settings(overview) for overview in overviews])
    differing = {
        key: [text.printable(cell) for cell in row]
        for key, row in every.items()
        if len(set(row)) > 1
    }
    said = "Each folder stands for its best trial. No test of noise is made between folders."
    facts = [Fact("How to read it", said)]
    unlike = keys.incomparable(differing, {})
    if unlike:
        said = (
            f"They differ in {text.listed(unlike)}, so their scores may measure different things."
        )
        facts.append(Fact("Caution", said))
    headline = f"{text.listed(names)}, side by side."
    answer = Answer(headline, "comparison", "caution" if unlike else "neutral", facts)
    answers = [answer_for(overview, shared=True) for overview in overviews]
    return SideBySide(names, answers, figures, differing, answer)


def _names(overviews: Sequence[Overview]) -> list[str]:
    """With as many of their parents' names as it takes to tell them apart."""
    parts = [overview.folder.path.resolve().parts[1:] for overview in overviews]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(set(parts)):
            break
    return names


def _rows(columns: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, text.MISSING) for column in columns] for label in labels}


def _figures(overview: Overview) -> dict[str, str]:
    if (trial := leading_trial(overview)) is None:
        return {}
    result = overview.run(trial).read_result()
    named = result.named if result else {}
    numbers = {
        "Training reward" if result and not result.validated else "Validation score": trial.score,
        "Its standard error": trial.score_error,
        **{name: value for name, value in named.items() if not name.startswith("error/")},
        "Test score, on its own seed": trial.test_score,
        "Starting model's test score": trial.initial_test_score,
        "KL": trial.kl,
        "Forgetting": trial.forgetting,
    }
    return {
        "Shown": f"{overview.label(trial)}, {outcome(trial)}",
        **{label: text.figure(value) for label, value in numbers.items() if value is not None},
        "Steps": str(trial.steps or text.MISSING),
        "Interventions": str(trial.interventions),
    }


def _settings(overview: Overview) -> dict[str, str]:
    if (trial := leading_trial(overview)) is None:
        return {}
    settings = read_settings(overview.run(trial)) | trial.params
    shown = {key: paths.last_part(key, value) for key, value in settings.items()}
    # Not rounded, or two settings that differ could look the same.
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in shown.items()
    }
