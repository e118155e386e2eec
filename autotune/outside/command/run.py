"""A run of an outside trainer: watches its output, and ends or restarts it."""

import math
import time
from dataclasses import replace

from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.outside.command.launch import TrainerLaunch
from autotune.outside.command.placeholders import check_command, reaches, updates_per_step
from autotune.outside.command.restarts import (
    RestartPoint,
    Restarts,
    checkpoints_in,
    discard_checkpoints,
    is_marked_whole,
)
from autotune.outside.logged import LoggedRun, LoggedState
from autotune.pilot.actions import CONFIG_KEYS, Abilities, config_key
from autotune.process.interrupts import Interrupted, deferred_signals
from autotune.store import files
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.signals import Signals
from trainer.step.settings import initial_knobs

_RESTART_KNOBS = ("lr", "kl_coef")
_LOOK_EVERY_S = 1.0


class _CommandState(LoggedState):
    points: list[RestartPoint]
    restarts: int


def restart_keys(config: RunConfig) -> dict[str, str]:
    """The knobs that a restart can change, each with its key."""
    keys = {knob: config_key(config, CONFIG_KEYS[knob]) for knob in _RESTART_KNOBS}
    resume = config.outside.resume_command
    return {knob: key for knob, key in keys.items() if resume and reaches(config, resume, key)}


def _restarts_schedule(config: RunConfig) -> bool:
    """verl keeps its schedule in a checkpoint's `extra`, with the old rate."""
    arguments = config.outside.resume_command or ()
    return any("load_contents=" in one and "extra" not in one for one in arguments)


class CommandRun:
    """It ends when the trainer does, so `total_steps` is only what the config expects."""

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        check_command(config)
        self._config, self._updates = config, updates_per_step(config)
        self.total_steps = config.steps * self._updates
        resume = config.outside.resume_command
        self._keys = restart_keys(config)
        # Going back to the start means running `command`, which is no use without the remedy.
        from_start = all(reaches(config, config.command or (), key) for key in self._keys.values())
        restarts = self._restarts = Restarts(folder, initial_knobs(config), from_start=from_start)
        self._state_path = restarts.root / "supervisor.json"
        saved = files.read_record(self._state_path, _CommandState)
        if saved and resume and restarts.exists(saved.points[-1]):
            restarts.points, self._crashes = list(saved.points), saved.restarts
        else:
            saved, self._crashes = None, 0
            self._state_path.unlink(missing_ok=True)
        begun = bool(folder.read_metrics())
        abilities = Abilities(frozenset(self._keys), rollback=bool(resume), adjust=False)
        self._log = LoggedRun(
            config, folder, abilities, restarts, restarts, saved, self.total_steps
        )
        self._supervisor, self._state = self._log.supervisor, self._log.supervisor.state
        self._launch: TrainerLaunch | None = None
        self._over = False
        self._looked = 0.0
        if begun and saved is None:
            lack = "no checkpoint was found" if resume else "there is no `outside.resume_command`"
            self._supervisor.note(
                "resume", f"{lack}, so the trainer started again from the beginning"
            )

    def advance(self) -> Signals | None:
        written = self._log.written
        # A step can take an hour, and a pre-empted job has seconds.
        with deferred_signals() as stop:
            while not written and not self._over and not stop.signal:
                self._follow(self._launch) if self._launch else self._start()
        if stop.signal:
            raise Interrupted(stop.signal)
        return written.popleft() if written else None

    def checkpoint(self) -> None:
        """The trainer saves when it sees fit. This takes in what it has saved so far."""
        if self._launch:
            self._adopt(self._launch)

    def finish(self, pruned: str | None = None) -> RunResult:
        self.close()
        self._log.flush()
        self._restarts.from_start = False  # No checkpoint holds the starting model.
        result = self._supervisor.finish(pruned, self._restarts.link_model)
        if pruned or (result.status != "failed" and not self._config.checkpoint.save_model):
            discard_checkpoints(self._restarts.run)
        return result

    def close(self) -> None:
        launch, self._launch = self._launch, None
        if launch:
            launch.end()
            self._adopt(launch)

    def _start(self) -> None:
        config, restarts, step = self._config, self._restarts, self._state.step
        self._steer(restarting=True)
        if not self._over and not restarts.exists(restarts.points[-1]):
            self._replace_lost_checkpoint()
        if self._over:
            return
        values = {key: getattr(restarts.knobs, knob) for knob, key in self._keys.items()}
        start, length = restarts.points[-1], self.total_steps
        if "lr" in self._keys and start.path and _restarts_schedule(config):
            values[self._keys["lr"]] *= start.decay
        # Steps that were rolled back count against the run's length, unless the trainer has shown
        # that `steps` is not its length.
        if config.epochs is None and step <= length:
            length = max(length - max(step, start.step), 1) + start.policy_step
            values["steps"] = math.ceil(length / self._updates)
        self._launch = TrainerLaunch(with_values(config, values), restarts, step, length)

    def _replace_lost_checkpoint(self) -> None:
        """A trainer that keeps only its newest checkpoints can delete ours before it has ended."""
        seen = f"the trainer has deleted its checkpoint of step {self._restarts.points[-1].step}"
        if points := self._restarts.restore_points:
            self._supervisor.note("restart", f"{seen}; went on from step {points[-1]}")
            self._go_back(points[-1])
        else:
            self._supervisor.end("failed", f"{seen}, and no earlier one is left; have it keep more")
            self._over = True

    def _follow(self, launch: TrainerLaunch) -> None:
        signals = launch.next_record()
        if signals is not None:
            self._observe(launch, signals)
        elif launch.ended:
            self._ended(launch)
        elif time.monotonic() - self._looked > _LOOK_EVERY_S:
            self._adopt(launch)
        if self._launch:
            newest = self._restarts.points[-1]
            self._steer(restarting=bool(newest.path) and self._state.step <= newest.step + 1)

    def _steer(self, *, restarting: bool) -> None:
        """A new value takes a restart, so it waits until the trainer has just saved."""
        supervisor, restarts = self._supervisor, self._restarts
        due = [one for one in supervisor.requests.pending() if one.stop or restarting]
        actions = supervisor.steer(due)
        if self._state.outcome == "cancelled":
            self.close()
            self._log.flush()
            self._over = True
            if restarts.points[-1].path:
                supervisor.go_back(restarts.points[-1].step)  # No later model can be returned.
        elif self._launch and any(action.changes for action in actions):
            self._go_back(restarts.points[-1].step)

    def _go_back(self, step: int) -> None:
        """Restart from `step`, for a reason other than a verdict."""
        self._supervisor.go_back(step)
        self._supervisor.pilot.forget_after(step)
        self._prepare_restart()

    def _observe(self, launch: TrainerLaunch, signals: Signals) -> None:
        # The trainer has moved on, so whatever it saved at earlier steps is whole.
        self._adopt(launch, whole_before=launch.policy_step)
        knobs, logged = self._restarts.knobs, signals.kl_coef
        if knobs.kl_controller != "fixed" and logged and 0 < logged < math.inf:
            # verl does not save its adaptive coefficient, so a restart must be told it.
            self._restarts.set_knobs(replace(knobs, kl_coef=logged))
        self._state.weights_step = signals.step
        actions = self._log.observe(signals, whole=launch.validates_in_line)
        validated = signals.score is not None and not self._log.validating
        if launch.validates_in_line or validated or self._state.reason:
            self._log.flush()
        if self._state.reason:
            self.close()
            self._over = True
        elif any(action.kind == "rollback" for action in actions):
            self._prepare_restart()

    def _ended(self, launch: TrainerLaunch) -> None:
        (crash, passing), outside = launch.failure(), self._config.outside
        self._log.flush()
        if crash is None:
            self._adopt(launch, whole_before=math.inf)
        self.close()
        points = self._restarts.restore_points if outside.resume_command else []
        if passing and points and self._crashes < outside.max_restarts:
            self._crashes += 1
            again = f"restart {self._crashes} of {outside.max_restarts}"
            self._supervisor.note("restart", f"{crash}; went on from step {points[-1]}, {again}")
            self._go_back(points[-1])
            return
        self._over = True
        if crash:
            self._supervisor.end("failed", crash)

    def _prepare_restart(self) -> None:
        if self._launch:
            self._launch.end()
            self._launch = None
        self._save()
        config = self._config
        told_its_length = reaches(config, config.outside.resume_command or (), "steps")
        self._over = told_its_length and not config.epochs and self._state.step == self.total_steps

    def _adopt(self, launch: TrainerLaunch, whole_before: float = 0) -> None:
        """Make restore points of the new checkpoints whose steps are on record."""
        self._looked, restarts = time.monotonic(), self._restarts
        on_record = self._state.step - launch.offset
        new = [
            RestartPoint(
                step=at + launch.offset,
                policy_step=at,
                path=str(path.relative_to(restarts.run.path)),
                decay=self._decay(at + launch.offset),
            )
            for at, path in sorted(checkpoints_in(launch.checkpoint_dir).items())
            if at > restarts.points[-1].policy_step
            and (at < whole_before or (at <= on_record and is_marked_whole(path, at)))
        ]
        if new:
            restarts.points += new
            self._save()

    def _decay(self, step: int) -> float:
        rates = [one.lr for one in self._log.curve.records if one.lr and one.step <= step]
        if len(rates) < 2 or not rates[-1] < rates[-2]:
            return self._restarts.points[-1].decay  # It is constant, or still warming up.
        return min(rates[-1] / self._restarts.knobs.lr, 1)

    def _save(self) -> None:
        points, logged = self._restarts.points, dict(self._log.state())
        files.write_record(
            self._state_path, _CommandState(**logged, points=points, restarts=self._crashes)
        )
