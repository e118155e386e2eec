"""A run of an outside trainer: watches its output, and ends or restarts it."""

import math
import time
from dataclasses import replace

from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.drivers.command.launch import Launch
from autotune.drivers.command.logbook import Logbook, LogbookState
from autotune.drivers.command.placeholders import check_command, reaches
from autotune.drivers.command.saves import Point, Saves, checkpoints_in, is_marked_whole
from autotune.interrupts import Interrupted, deferred_signals
from autotune.pilot.actions import CONFIG_KEYS, Abilities, config_key
from autotune.store import files
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.signals import Signals
from trainer.step.settings import initial_knobs

_START = Point(step=0, policy_step=0)
_RESTART_KNOBS = ("lr", "kl_coef")
_LOOK_EVERY_S = 1.0


class _State(LogbookState):
    points: list[Point]
    restarts: int


class CommandRun:
    """It ends when the trainer does, so `total_steps` is only what the config expects."""

    state_bytes = 0

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        check_command(config)
        self._config, self._saves = config, Saves(folder)
        self.total_steps = config.steps
        resume = config.outside.resume_command
        self._keys = {
            knob: key
            for knob in _RESTART_KNOBS
            if resume and reaches(config, resume, key := config_key(config, CONFIG_KEYS[knob]))
        }
        state = files.read_record(self._saves.state_path, _State)
        if state and not (resume and self._saves.exists(state.points[-1])):
            state = None
        begun = bool(folder.read_metrics())
        abilities = Abilities(frozenset(self._keys), rollback=bool(resume), adjust=False)
        self._book = Logbook(config, folder, abilities, initial_knobs(config), state)
        self._points = list(state.points) if state else [_START]
        """The checkpoints that led to the current weights, oldest first."""
        self._restarts = state.restarts if state else 0
        self._launch: Launch | None = None
        self._failure: str | None = None
        self._over = False
        self._looked = 0.0
        if state is None:
            self._saves.state_path.unlink(missing_ok=True)
        if begun and state is None:
            lack = "no checkpoint was found" if resume else "there is no `outside.resume_command`"
            self._book.note("resume", f"{lack}, so the trainer started again from the beginning")

    def advance(self) -> Signals | None:
        written = self._book.written
        # A step can take an hour, and a pre-empted job has seconds.
        with deferred_signals() as stop:
            while not written and not self._over and not stop.signal:
                self._follow(self._launch or self._start())
        if stop.signal:
            raise Interrupted(stop.signal)
        return written.popleft() if written else None

    def checkpoint(self) -> None:
        """The trainer saves when it sees fit. This takes in what it has saved so far."""
        if self._launch:
            self._adopt(self._launch)

    def finish(self, pruned: str | None = None) -> RunResult:
        self.close()
        book, returned = self._book, None
        if not pruned and not self._failure:
            saved = {p.step: p for p in self._points if p.path and self._saves.exists(p)}
            returned = book.choose(list(saved))
            reached = max((record.step for record in book.curve.records), default=0)
            model = saved.get(returned or max(saved, default=0))
            if model and (returned or model.step >= reached) and self._config.checkpoint.save_model:
                self._saves.link_model(model)
                returned = returned or (model.step if model.step < book.step else None)
        result = book.conclude(returned, pruned=pruned, failure=self._failure)
        if pruned or (not self._failure and not self._config.checkpoint.save_model):
            self._saves.discard()
        return result

    def close(self) -> None:
        launch, self._launch = self._launch, None
        if launch:
            launch.end()
            self._adopt(launch)

    def _start(self) -> Launch:
        book, config, start = self._book, self._config, self._points[-1]
        values: dict[str, object] = {k: getattr(book.knobs, knob) for knob, k in self._keys.items()}
        if config.epochs is None:
            # Steps that were rolled back count against the run's length.
            values["steps"] = max(config.steps - max(book.step, start.step), 1) + start.policy_step
        self._launch = Launch(with_values(config, values), self._saves, start, book.step)
        return self._launch

    def _follow(self, launch: Launch) -> None:
        signals = launch.next_record()
        if signals is not None:
            self._observe(launch, signals)
        elif launch.ended:
            self._ended(launch)
        elif time.monotonic() - self._looked > _LOOK_EVERY_S:
            self._adopt(launch)

    def _observe(self, launch: Launch, signals: Signals) -> None:
        book = self._book
        # The trainer has moved on, so whatever it saved at earlier steps is whole.
        self._adopt(launch, whole_before=launch.policy_step)
        logged = signals.kl_coef
        if book.knobs.kl_controller != "fixed" and logged and 0 < logged < math.inf:
            # verl does not save its adaptive coefficient, so a restart must be told it.
            book.knobs = replace(book.knobs, kl_coef=logged)
        actions = book.observe(signals, [point.step for point in self._usable_points()])
        if launch.validates_in_line or signals.score is not None:
            book.flush()
        for action in actions:
            if action.kind == "rollback":
                self._go_back(action.restore_to or 0)
            elif action.kind == "stop":
                self.close()
                book.flush()
                self._over = True

    def _ended(self, launch: Launch) -> None:
        book, failure, outside = self._book, launch.failure(), self._config.outside
        book.flush()
        if failure is None:
            self._adopt(launch, whole_before=math.inf)
        self.close()
        points = self._usable_points()
        if failure and failure.passing and points and self._restarts < outside.max_restarts:
            self._restarts += 1
            again = f"restart {self._restarts} of {outside.max_restarts}"
            book.note("restart", f"{failure.cause}; went on from step {points[-1].step}, {again}")
            book.rewind(points[-1].step)
            self._go_back(points[-1].step)
        else:
            self._failure, self._over = failure.cause if failure else None, True

    def _go_back(self, step: int) -> None:
        if self._launch:
            self._launch.end()
            self._launch = None
        self._points = [point for point in self._points if point.step <= step]
        self._save()
        config = self._config
        told_its_length = reaches(config, config.outside.resume_command or (), "steps")
        self._over = told_its_length and not config.epochs and self._book.step >= config.steps

    def _usable_points(self) -> list[Point]:
        config = self._config
        if not config.outside.resume_command:
            return []
        # Going back to the start means running `command`, which is no use without the remedy.
        can_start = all(reaches(config, config.command or (), key) for key in self._keys.values())
        return [p for p in self._points if (self._saves.exists(p) if p.path else can_start)]

    def _adopt(self, launch: Launch, whole_before: float = 0) -> None:
        """Make restore points of the new checkpoints whose steps are on record."""
        self._looked = time.monotonic()
        on_record = self._book.step - launch.offset
        new = [
            Point(
                step=at + launch.offset,
                policy_step=at,
                path=str(path.relative_to(self._saves.run.path)),
            )
            for at, path in sorted(checkpoints_in(launch.checkpoint_dir).items())
            if at > self._points[-1].policy_step
            and (at < whole_before or (at <= on_record and is_marked_whole(path, at)))
        ]
        if new:
            self._points += new
            self._save()

    def _save(self) -> None:
        state = _State(**dict(self._book.state()), points=self._points, restarts=self._restarts)
        files.write_record(self._saves.state_path, state)
