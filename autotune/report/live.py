"""The live view: a table that redraws in a terminal, and plain lines anywhere else."""

import logging
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from autotune.report import text
from autotune.report.overview import Folder, Overview, outcome
from autotune.report.progress import FolderProgress, RunProgress, Watcher, notable_incidents
from autotune.report.quiet import say, terminal
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident
from autotune.store.study_records import TrialRecord
from autotune.watchdog.rules import title_of

_POLL_S = 0.5
_LINE_EVERY_S = 10
_MOST_INCIDENTS = 4
"""Under the table, which has to fit the screen."""
_DONE = {"adjust": "adjusted", "undo": "undone", "rollback": "rolled back", "stop": "stopped"}
_WOULD = {"rollback": "roll back"}
_CPU_SHARE = 0.02
"""The view polls less often on a large folder, so that it takes at most this share of a core."""

_log = logging.getLogger(__name__)


@contextmanager
def live_view(folder: Folder) -> Iterator[None]:
    """Show the folder's progress until the block ends. It only reads, and cannot fail the block."""
    console = terminal()
    with ExitStack() as stack:
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            live.start()
            stack.callback(_stop, live)
        view = _View(folder, live)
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
    def __init__(self, folder: Folder, live: Live | None) -> None:
        self._folder = folder
        self._live = live
        self._watcher = Watcher(folder)
        self._last_line_s = -_LINE_EVERY_S / 2
        self._last_runs: list[str] = []
        self._told_incidents: dict[RunFolder, int] = {}
        self._told_trials: set[int] = set()
        # What ended before a resume is old news.
        with suppress(Exception):
            progress = self._watcher.poll()
            self._told_trials = {trial.number for trial in progress.overview.ended}
            self._told_incidents = {run.run: len(run.incidents) for run in progress.running}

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
        if self._live:
            self._live.update(_table(progress), refresh=True)
        elif progress.elapsed_s - self._last_line_s >= _line_gap(progress):
            runs = [_run_line(run, progress.overview) for run in progress.running if run.step]
            if runs and runs != self._last_runs:
                self._last_line_s, self._last_runs = progress.elapsed_s, runs
                say(" | ".join(filter(None, [*runs, _status(progress)])))

    def _news(self, progress: FolderProgress) -> Iterator[str]:
        """Lines worth keeping in the scrollback: each event is told once."""
        overview = progress.overview
        ended = [trial for trial in overview.ended if trial.number not in self._told_trials]
        self._told_trials.update(trial.number for trial in ended)
        # Among many trials, the table shows the latest incident and the scrollback stays short.
        if not (self._live and overview.manifest):
            for run in progress.running:
                yield from self._incident_lines(overview, run.run, run.label, run.incidents)
            for trial in ended:
                folder = overview.run(trial)
                label = overview.label(trial)
                yield from self._incident_lines(overview, folder, label, notable_incidents(folder))
        if overview.manifest:
            yield from (_trial_line(overview, trial) for trial in ended)

    def _incident_lines(
        self, overview: Overview, run: RunFolder, label: str, incidents: list[Incident]
    ) -> Iterator[str]:
        told = self._told_incidents.get(run, 0)
        self._told_incidents[run] = len(incidents)
        for incident in incidents[told:]:
            grave = incident.action in ("rollback", "stop") or incident.severity == "alarm"
            routine = incident.action == incident.severity == "note"
            if grave or not (routine or overview.manifest):
                line = _incident_line(overview, label, incident)
                yield _hanging(line) if self._live else line


def _line_gap(progress: FolderProgress) -> float:
    # A run of days should not fill its batch job's log.
    return min(max(_LINE_EVERY_S, progress.elapsed_s / 30), 300)


def _table(progress: FolderProgress) -> Group:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("", no_wrap=True)
    table.add_column("", width=16)
    for name in ("step", "reward", "score", "KL"):
        table.add_column(name, justify="right", no_wrap=True)
    for run in progress.running:
        table.add_row(
            Text(text.printable(run.label if progress.overview.manifest else "run")),
            ProgressBar(
                run.total_steps or 1,
                (run.step or 0) if run.total_steps else 0,
                complete_style="cyan",
                finished_style="cyan",
            ),
            _steps(run),
            *map(text.figure, (run.reward, run.score, run.kl)),
        )
    elapsed = "" if progress.left_s else f"{text.duration(progress.elapsed_s)} elapsed"
    status = ", ".join(filter(None, [_status(progress), elapsed]))
    shown: list[Table | Text] = [table, *_latest_incidents(progress)] if progress.running else []
    return Group(Text(), *shown, Text(text.printable(status), "bold"))


def _latest_incidents(progress: FolderProgress) -> Iterator[Text]:
    """Each trial's latest, on lines of its own. A single run's are in the scrollback."""
    latest = [(run.label, run.incidents[-1]) for run in progress.running if run.incidents]
    latest.sort(key=lambda pair: pair[1].action == "note")
    for label, incident in latest[:_MOST_INCIDENTS] if progress.overview.manifest else ():
        line = _hanging(_incident_line(progress.overview, label, incident), most_lines=3)
        yield Text(text.printable(line), "dim" if incident.action == "note" else "yellow")


def _incident_line(overview: Overview, label: str, incident: Incident) -> str:
    who = f"{label}, " if overview.manifest else ""
    return f"{who}step {incident.step}: {_incident(incident)}: {incident.message}"


def _hanging(line: str, most_lines: int | None = None) -> str:
    width = max(terminal().width, 20)
    return textwrap.fill(
        line,
        width,
        subsequent_indent="    ",
        break_on_hyphens=False,
        max_lines=most_lines,
        placeholder=" …",
    )


def _steps(run: RunProgress) -> str:
    if run.step is None:
        return "loading"
    return f"{run.step}/{run.total_steps}" if run.total_steps else str(run.step)


def _incident(incident: Incident) -> str:
    done = _DONE.get(incident.action, incident.severity)
    if incident.would:
        done = f"would {_WOULD.get(incident.would, incident.would)}"
    return f"{title_of(incident.rule)} ({done})"


def _figures(**figures: float | None) -> list[str]:
    return [f"{name} {text.figure(value)}" for name, value in figures.items() if value is not None]


def _run_line(run: RunProgress, overview: Overview) -> str:
    line = ", ".join(
        [f"step {_steps(run)}", *_figures(reward=run.reward, score=run.score, KL=run.kl)]
    )
    if overview.manifest and run.incidents:
        line += f", {_incident(run.incidents[-1])} at {run.incidents[-1].step}"
    return f"{run.label}: {line}" if overview.manifest else line


def _trial_line(overview: Overview, trial: TrialRecord) -> str:
    figures = [text.count(trial.steps, "step"), *_figures(score=trial.score, KL=trial.kl)]
    if trial.interventions:
        figures.append(text.count(trial.interventions, "intervention"))
    line = f"{overview.label(trial)} {outcome(trial)}: {', '.join(figures)}"
    if trial.reason and trial.state != "pruned":
        line += f" ({text.one_line(trial.reason)})"
    return line


def _status(progress: FolderProgress) -> str:
    overview, parts = progress.overview, []
    if overview.manifest:
        parts.append(f"{len(overview.ended)} of {overview.asked} trials")
    if overview.manifest and overview.manifest.reruns and overview.finished:
        parts.append(f"{progress.reruns_done} of {overview.manifest.reruns} reruns")
    if overview.manifest and overview.best:
        best = overview.best
        parts.append(f"best so far {overview.label(best)} at {text.figure(best.merit)}")
    if progress.left_s:
        parts.append(f"about {text.duration(progress.left_s)} left")
    return ", ".join(parts)
