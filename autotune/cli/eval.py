"""`autotune eval`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from autotune.verbs.evaluating import Difference, EvalResult

_OUTCOMES = {"better": "The first is better:", "worse": "The first is worse:"}


def command(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_RUN_OR_STUDY", help="A hub name, or any such folder."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.yaml] [KEY=VALUE]...", help="The prompts (data.test) and the reward."
        ),
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="Another of these, to compare it with row by row.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="A JSONL file for each row's text and reward."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Score a model or an adapter on data.test, or a run on its own test prompts."""
    import json
    from dataclasses import asdict

    from autotune.config.loading import file_and_overrides
    from autotune.report.quiet import say
    from autotune.verbs.evaluating import evaluate

    result = evaluate(model, *file_and_overrides(arguments or ()), against=against, out=out)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    lines = [*_scores(result), *(_comparison(result.against) if result.against else ())]
    for line in [*lines, *([f"Wrote each row to {out}."] if out else [])]:
        say(line)


def _figure(value: float, error: float, sign: str = "") -> str:
    from autotune.report.text import figure

    return f"{figure(value, sign)} (standard error {figure(error)})"


def _scores(result: "EvalResult") -> Iterator[str]:
    yield f"{result.model} on {result.prompts:,} prompts:"
    sampled = _figure(result.score, result.score_error)
    yield f"  Sampled  {sampled}, at temperature {result.temperature:g}"
    yield f"  Greedy   {_figure(result.greedy_score, result.greedy_score_error)}"
    for name, value in result.named.items():
        repeats = name.startswith("val_reward/") and value == result.score
        if (error := result.named.get(f"error/{name}")) is not None and not repeats:
            label = name.replace("val_reward/", "Reward part ")
            yield f"  {label}, sampled: {_figure(value, error)}"
    if result.truncated:
        yield f"  The length limit cut off {100 * result.truncated:.3g}% of the sampled responses."
    yield from (f"  {notice}" for notice in result.notices)


def _comparison(found: "Difference") -> Iterator[str]:
    from autotune.report.text import count, one_line

    yield from _scores(found.other)
    yield _OUTCOMES.get(found.outcome, "These prompts do not tell the two apart:")
    yield f"  Sampled  {_figure(found.difference, found.difference_error, '+')}"
    yield f"  Greedy   {_figure(found.greedy_difference, found.greedy_difference_error, '+')}"
    for label, rows, most in (
        ("Fixed ", found.fixed, found.most_fixed),
        ("Broke ", found.broken, found.most_broken),
    ):
        line = f"  {label}   {count(rows, 'row')}, by the greedy response."
        if most:
            asked, before, after = map(one_line, (most.prompt, most.before, most.after))
            line += f" To “{asked}” it writes “{after}”, and the second “{before}”."
        yield line
