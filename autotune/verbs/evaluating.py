"""Scores a model on held-out rows, alone or against another."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

from autotune.config.from_python import as_files
from autotune.config.layers import file_layer
from autotune.config.loading import ConfigSource, Overrides, overridden, read_layer, resolve, stack
from autotune.config.run_config import RunConfig
from autotune.judge.compare import Outcome, compare
from autotune.process.telemetry import switch_off_telemetry
from autotune.store.outputs import refuse_foreign, write_output
from autotune.verbs.subjects import model_named, run_named
from trainer.data.examples import Example
from trainer.errors import InputError
from trainer.interface import filled
from trainer.progress import logger, tracked

if TYPE_CHECKING:
    from trainer.episodes.episode import Episode
    from trainer.step.grading import Graded


@dataclass(frozen=True)
class Change:
    """A row whose greedy response scores otherwise than the other model's."""

    origin: str
    prompt: str
    before: str
    after: str


@dataclass(frozen=True)
class Difference:
    """This model less the other, row by row. Each error is one standard error."""

    other: "EvalResult"
    difference: float
    difference_error: float
    outcome: Outcome
    greedy_difference: float
    greedy_difference_error: float
    fixed: int
    broken: int
    """How many rows' greedy responses score higher, and lower."""
    most_fixed: Change | None
    most_broken: Change | None


@dataclass(frozen=True)
class EvalResult:
    """Mean raw rewards, each with its standard error over prompts."""

    model: str
    prompts: int
    temperature: float
    score: float
    score_error: float
    greedy_score: float
    greedy_score_error: float
    named: dict[str, float]
    """Of the sampled responses: `pass@K`, `val_reward/COMPONENT`, `score/SET` and `error/...`."""
    truncated: float
    unscored: float
    """Shares of the sampled responses. An unscored one counts as a large penalty."""
    notices: list[str]
    against: Difference | None = None


@dataclass
class _Sheet:
    """One model's rewards. Its text waits on disk, so that memory does not grow with the rows."""

    rows: IO[str]
    rewards: list[float] = field(default_factory=list)
    greedy: list[float] = field(default_factory=list)
    components: list[dict[str, float]] = field(default_factory=list)
    truncated: int = 0
    failure: str = ""

    def add(self, graded: "Graded") -> None:
        self.rewards += (one.reward for one in graded.sampled)
        self.greedy.append(graded.greedy.reward)
        self.components += ({**one.components} for one in graded.sampled)
        self.truncated += sum(not one.ended for one in graded.sampled)
        self.failure = self.failure or graded.sampled[0].failure or ""
        first, *more = map(_response, graded.sampled)
        prompt = graded.greedy.prompt
        row = {"origin": prompt.origin, "prompt": prompt.plain, **first}
        row |= {"greedy": _response(graded.greedy)} | ({"more_samples": more} if more else {})
        self.rows.write(json.dumps(row) + "\n")

    def read(self) -> Iterator[dict[str, Any]]:
        self.rows.seek(0)
        return map(json.loads, self.rows)


def evaluate(
    model: str | Path,
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    against: str | Path | None = None,
    out: str | Path | None = None,
) -> EvalResult:
    """Do what `autotune eval` does. `out` gets a line of JSON for each row."""
    switch_off_telemetry()
    names = [str(name) for name in (model, against) if name is not None]
    runs = list(map(run_named, names))
    if out:
        refuse_foreign(Path(out))
    given = read_layer(as_files(config) or None, as_files(overrides), None)
    # Both models get the same prompts, reward and sampling: a run's, beneath what is asked.
    recorded = [file_layer(run.config_path) for run in runs if run]
    settings = resolve(overridden(stack(*recorded[:1], given), {"eval.greedy": False}, None))
    # The model that a run or a task starts from is no base for someone else's adapter.
    asked = settings.model.model_copy(update={} if "model.path" in given else {"path": None})
    models = (model_named(name, run, asked) for name, run in zip(names, runs, strict=True))
    configs = [settings.model_copy(update={"model": one}) for one in models]
    rows, notices = _rows(settings if recorded else configs[0])
    from trainer.step.grading import Grading

    gradings, own_notices = list(map(Grading, configs)), []
    for grading in gradings:
        rows, said = grading.fitting(rows)
        own_notices.append([*notices, *said])
    with TemporaryFile("w+") as own, TemporaryFile("w+") as other:
        sheets, results = [_Sheet(own), _Sheet(other)][: len(names)], []
        for name, grading, sheet, said in zip(names, gradings, sheets, own_notices, strict=True):
            logger.info(f"Scoring {name} on {len(rows):,} prompts.")
            for graded in tracked(grading.grade(rows), "Scored", "prompts", len(rows)):
                sheet.add(graded)
            results.append(_result(name, settings, rows, sheet, said))
        if out:
            write_output(Path(out), map(_line, zip(*(one.read() for one in sheets), strict=True)))
        if against is None:
            return results[0]
        return replace(results[0], against=_difference(sheets[0], sheets[1], results[1]))


def _rows(config: RunConfig) -> tuple[Sequence[Example], Sequence[str]]:
    from trainer.inputs.check import check_scoring
    from trainer.inputs.setup import prepare
    from trainer.inputs.sources import read_test

    if not (config.data.test or config.data.train or config.task or config.rollout.environment):
        raise InputError("no prompts: set data.test, or name a run's config")
    rows, notices = read_test(config) if config.data.test else (prepare(config).test, ())
    check_scoring(config, rows)
    return rows, notices


def _response(episode: "Episode") -> dict[str, object]:
    return {
        "response": episode.text,
        "reward": episode.reward if math.isfinite(episode.reward) else None,
        "components": episode.components,
        "truncated": not episode.ended,
    } | ({"messages": episode.conversation} if episode.messages else {})


def _line(rows: Sequence[dict[str, Any]]) -> str:
    own, *other = rows
    for row in other:
        own["against"] = {key: row[key] for key in row if key not in ("origin", "prompt")}
    return json.dumps(own, ensure_ascii=False) + "\n"


def _result(
    name: str, config: RunConfig, rows: Sequence[Example], sheet: _Sheet, notices: list[str]
) -> EvalResult:
    from trainer.step.estimates import mean_and_error, named_figures, prompt_scores

    if (unscored := fmean(map(math.isnan, sheet.rewards))) == 1:
        raise InputError(f"no response of {name} could be scored: {sheet.failure}")
    if unscored:
        count = f"{sum(map(math.isnan, sheet.rewards))} of {len(sheet.rewards)} responses"
        notices.append(f"{count} could not be scored, and count as a penalty. {sheet.failure}")
    sets = [one.held_out_set for one in rows]
    return EvalResult(
        name,
        len(rows),
        config.rollout.temperature,
        *mean_and_error(prompt_scores(sheet.rewards, config.eval.n)),
        *mean_and_error(filled(sheet.greedy)),
        named_figures(sheet.rewards, sheet.components, sets, config.eval),
        sheet.truncated / len(sheet.rewards),
        unscored,
        notices,
    )


def _difference(own: _Sheet, other: _Sheet, theirs: EvalResult) -> Difference:
    from trainer.step.estimates import prompt_scores

    # Scored as one list, so that an unscored response counts the same for both.
    count = theirs.prompts
    sampled = prompt_scores([*own.rewards, *other.rewards], len(own.rewards) // count)
    greedy = filled([*own.greedy, *other.greedy])
    gaps = [new - old for new, old in zip(greedy[:count], greedy[count:], strict=True)]

    def change(gap: float) -> Change:
        new, old = (next(islice(one.read(), gaps.index(gap), None)) for one in (own, other))
        said = (row["greedy"]["response"] for row in (old, new))
        return Change(new["origin"], new["prompt"], *said)

    by_sample, by_greedy = (compare(both[:count], both[count:]) for both in (sampled, greedy))
    return Difference(
        theirs,
        by_sample.gap,
        by_sample.error,
        by_sample.outcome(),
        by_greedy.gap,
        by_greedy.error,
        sum(gap > 0 for gap in gaps),
        sum(gap < 0 for gap in gaps),
        change(max(gaps)) if max(gaps) > 0 else None,
        change(min(gaps)) if min(gaps) < 0 else None,
    )
