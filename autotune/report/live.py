"""The live view: lines that are redrawn in a terminal or a notebook, or printed now and then."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from rich.console import Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autotune.report import text
from autotune.report.answer.model import is_routine
from autotune.report.overview import Folder, Overview, outcome
from autotune.report.progress import FolderProgress, RunProgress, Watcher
from autotune.report.quiet import say, terminal
from autotune.store.run_folder import RunFolder
from autotune.store.study_records import TrialRecord

_POLL_S = 0.5
_LINE_EVERY_S, _LONGEST_GAP_S = 10, 300
_CPU_SHARE = 0.02
"""The view polls less often on a large folder, so that it takes at most this share of a core."""

_log = logging.getLogger(__name__)


@contextmanager
def live_view(folder: Folder) -> Iterator[None]:
    """Show the folder's progress until the block ends. It only reads, and cannot fail the block."""
    console = terminal()
    with ExitStack() as stack:
        draw: Callable[[Padding], object] | None = None
        if console.is_jupyter:
            from IPython.display import display

            draw = display(Padding(""), display_id=True).update
        elif console.is_terminal and not console.is_dumb_terminal:
            live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            live.start()
            stack.callback(_stop, live)
            draw = partial(live.update, refresh=True)
        view = _View(folder, draw)
        done = threading.Event()
        thread = threading.Thread(target=view.follow, args=(done,), name="live-view", daemon=True)
        thread.start()
        stack.callback(thread.join, timeout=5)
        stack.callback(done.set)
        yield


def _stop(live: Live) -> None:
    with suppress(OSError):
        live.stop()


class _View:
    def __init__(self, folder: Folder, draw: Callable[[Padding], object] | None) -> None:
        self._folder = folder
        self._draw = draw
        self._watcher = Watcher(folder)
        self._last_line_s = -_LINE_EVERY_S / 2
        self._last_runs: list[str] = []
        self._told_incidents: dict[RunFolder, int] = {}
        self._told_trials: set[int] = set()
        # What ended before a resume is old news.
        with suppress(Exception):
            progress = self._watcher.poll()
            self._told_trials = {trial.number for trial in progress.overview.ended}
            self._told_incidents = {r.run: len(r.run.read_incidents()) for r in progress.running}

    def follow(self, done: threading.Event) -> None:
        cost_s = 0.0
        while not done.wait(max(_POLL_S, cost_s / _CPU_SHARE)):
            started = time.thread_time()
            self._update()
            cost_s = time.thread_time() - started
        self._update()

    def _update(self) -> None:
        try:
            if self._folder.exists():
                self._show(self._watcher.poll())
        except Exception:
            _log.debug("the live view skipped an update", exc_info=True)

    def _show(self, progress: FolderProgress) -> None:
        for line in self._news(progress):
            say(line)
        # A run of days should not fill its batch job's log.
        gap_s = min(max(_LINE_EVERY_S, progress.elapsed_s / 30), _LONGEST_GAP_S)
        if self._draw:
            self._draw(_frame(progress))
        elif progress.elapsed_s - self._last_line_s >= gap_s:
            runs = [_run_line(run, progress.overview) for run in progress.running if run.step]
            if runs and runs != self._last_runs:
                self._last_line_s, self._last_runs = progress.elapsed_s, runs
                say(" | ".join(filter(None, [*runs, _status(progress)])))

    def _news(self, progress: FolderProgress) -> Iterator[str]:
        """Lines worth keeping in the scrollback: each event is told once."""
        overview = progress.overview
        ended = [trial for trial in overview.ended if trial.number not in self._told_trials]
        self._told_trials.update(trial.number for trial in ended)
        runs = {run.run: run.label for run in progress.running}
        runs |= {overview.run(trial): overview.label(trial) for trial in ended}
        for run, label in runs.items():
            incidents, who = run.read_incidents(), f"{label}, " if overview.manifest else ""
            told, self._told_incidents[run] = self._told_incidents.get(run, 0), len(incidents)
            origin = run.read_origin()  # The earlier run has told its own.
            for one in incidents[max(told, origin.incidents if origin else 0) :]:
                # Among many trials only alarms are told. Each trial's line counts the rest.
                if one.severity == "alarm" if overview.manifest else not is_routine(one):
                    yield f"{who}step {one.step}: {one.message}"
        if overview.manifest:
            yield from (_trial_line(overview, trial) for trial in ended)


def _frame(progress: FolderProgress) -> Padding:
    table = Table.grid(padding=(0, 2))
    for run in progress.running:
        done = (run.step or 0) if run.total_steps else 0
        bar = ProgressBar(run.total_steps or 1, done, width=12, complete_style="cyan")
        table.add_row(bar, Text(text.printable(_run_line(run, progress.overview))))
    elapsed = "" if progress.left_s else f"{text.duration(progress.elapsed_s)} elapsed"
    status = ", ".join(filter(None, [_status(progress), elapsed]))
    return Padding(Group(table, Text(text.printable(status), "bold")), (1, 0, 0, 0), expand=False)


def _run_line(run: RunProgress, overview: Overview) -> str:
    place = f"step {run.step}" + f"/{run.total_steps}" * bool(run.total_steps)
    figures = text.figures({"reward": run.reward, "last validation": run.score}, run.kl)
    line = "loading" if run.step is None else f"{place}: {', '.join(figures)}"
    return f"{run.label}, {line}" if overview.manifest else line


def _trial_line(overview: Overview, trial: TrialRecord) -> str:
    figures = [
        text.count(trial.steps, "step"),
        *text.figures({"validation": trial.score}, trial.kl),
    ]
    if trial.interventions:
        figures.append(text.count(trial.interventions, "intervention"))
    line = f"{overview.label(trial)} {outcome(trial)}: {', '.join(figures)}"
    if trial.reason and trial.state != "pruned":
        line += f" ({text.one_line(trial.reason)})"
    return line


def _status(progress: FolderProgress) -> str:
    overview, parts = progress.overview, []
    if manifest := overview.manifest:
        parts.append(f"{len(overview.ended)} of {overview.asked} trials ended")
        if manifest.reruns and overview.finished:
            parts.append(f"{progress.reruns_done} of {manifest.reruns} reruns")
        # The leader need not have the highest score, but this only rises.
        able = (trial for trial in overview.ended if outcome(trial) == "healthy")
        if merits := [trial.merit for trial in able if trial.merit is not None]:
            parts.append(f"highest {manifest.objective} {text.figure(max(merits))}")
    if progress.left_s:
        parts.append(f"about {text.duration(progress.left_s)} left")
    return ", ".join(parts)
