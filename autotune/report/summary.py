"""A folder in the terminal: the table of trials, the answer and what to type next."""

import json
from contextlib import suppress

from pydantic_core import to_json
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autotune.report import text
from autotune.report.answer import answer_for
from autotune.report.answer.sentences import Answer
from autotune.report.overview import Folder, Overview, outcome, read_overview
from autotune.report.progress import read_progress
from autotune.report.quiet import terminal
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import FORMAT
from autotune.store.study_records import TrialRecord

_STYLES = {"good": "green", "caution": "yellow", "bad": "red", "neutral": "cyan"}
_OUTCOME_STYLES = {"unhealthy": "red", "failed": "red", "over budget": "yellow", "pruned": "dim"}
_MOST_ROWS = 20
_PIPE_WIDTH = 140


def print_summary(folder: Folder) -> None:
    overview = read_overview(folder)
    answer = answer_for(overview)
    console = terminal()
    width = console.width if console.is_terminal else _PIPE_WIDTH
    options = console.options.update(width=width)
    with console.capture() as captured:
        for line in console.render_lines(_layout(overview, answer, width), options, pad=False):
            row = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            row.rstrip()
            console.print(row, soft_wrap=True)
        if answer.commands:
            console.print("\nNext", style="bold")
        # Commands are never wrapped, so that they can be pasted.
        column = max((len(c.line) for c in answer.commands if len(c.line) < width - 40), default=0)
        for line_text, purpose in answer.commands:
            typed = text.printable(line_text).ljust(column)
            console.print(Text.assemble(f"  {typed}", (f"  # {purpose}", "dim")), soft_wrap=True)
    encoding = console.encoding
    with suppress(BrokenPipeError):
        console.file.write(captured.get().encode(encoding, "replace").decode(encoding))
        console.file.flush()


def status_json(folder: Folder) -> str:
    overview = read_overview(folder)
    answer = answer_for(overview)
    status = {
        "format": FORMAT,
        "name": overview.name,
        "finished": overview.finished,
        "active": overview.active,
        "standing": answer.standing,
        "answer": answer.headline,
        "trials": overview.trials,
        "best": overview.best,
        "confirmation": overview.confirmation,
    }
    if isinstance(folder, RunFolder):
        status["result"] = folder.read_result()
    # pydantic writes NaN as null, and `json` escapes what a terminal could not print.
    return json.dumps(json.loads(to_json(status)), indent=2)


def _layout(overview: Overview, answer: Answer, width: int) -> Group:
    blocks: list[RenderableType] = []
    if overview.manifest and overview.trials:
        blocks.append(_trials_table(overview, list(overview.manifest.parameters), width))
    style = _STYLES[answer.tone]
    headline = text.printable(answer.headline)
    blocks.append(Text.assemble((headline, "bold"), (f"  [{answer.standing}]", style)))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, said in answer.facts:
        facts.add_row(label, _plain(said))
    blocks.append(Padding(facts, (0, 0, 0, 2)))
    return Group(*(Padding(block, (1, 0, 0, 0), expand=False) for block in blocks))


def _trials_table(overview: Overview, keys: list[str], width: int) -> RenderableType:
    ranked = sorted(overview.trials, key=overview.rank)
    shown = [_up_to_date(overview, trial) for trial in ranked[:_MOST_ROWS]]
    figures = {
        "trial": [f"{t.number} {t.baseline or ''}".strip() for t in shown],
        "outcome": ["best" if t == overview.best else outcome(t) for t in shown],
        "validation": [text.figure(t.score) for t in shown],
        "test, own seed" if overview.confirmation else "test": [
            text.figure(t.test_score) for t in shown
        ],
        "KL": [text.kl(t.kl) for t in shown],
        "steps": [str(t.steps or text.MISSING) for t in shown],
        "interventions": [str(t.interventions or text.MISSING) for t in shown],
    }
    if overview.manifest and overview.manifest.objective != "score":
        figures[f"by {overview.manifest.objective}"] = [text.figure(t.objective) for t in shown]
    params = {
        key: [text.setting(t.params[key]) if key in t.params else text.MISSING for t in shown]
        for key in keys
    }
    # The widest parameters are left out whole, until the rest fit.
    while params and sum(map(_width, [*figures.items(), *params.items()])) > width + 2:
        del params[max(params.items(), key=_width)[0]]
    table = Table(box=None, header_style="dim", pad_edge=False)
    for index, name in enumerate([*figures, *params]):
        table.add_column(_plain(name), justify="left" if index < 2 else "right", no_wrap=True)
    for row in zip(*figures.values(), *params.values(), strict=True):
        style = "bold green" if row[1] == "best" else _OUTCOME_STYLES.get(row[1])
        table.add_row(*map(_plain, row), style=style)
    hidden = {"more trial": len(ranked) - len(shown), "more parameter": len(keys) - len(params)}
    if more := [text.count(number, noun) for noun, number in hidden.items() if number]:
        return Group(table, Text(f"The report and --json have {text.listed(more)}.", "dim"))
    return table


def _up_to_date(overview: Overview, trial: TrialRecord) -> TrialRecord:
    if trial.state != "running":
        return trial
    now = read_progress(overview.run(trial), overview.label(trial))
    return trial.model_copy(update={"steps": now.step or 0, "score": now.score, "kl": now.kl})


def _width(column: tuple[str, list[str]]) -> int:
    name, cells = column
    return max(map(len, [name, *cells])) + 2


def _plain(cell: str) -> Text:
    return Text(text.printable(cell))
