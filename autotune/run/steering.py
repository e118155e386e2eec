"""What `autotune set` and `autotune stop` have asked of a run, through its folder."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from autotune.config.changes import CHANGEABLE, Change, final_values, parse_changes
from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.pilot.actions import CONFIG_KEYS, Action, act, as_value, config_key, note
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, RunResult, Steering, Value
from autotune.store.study_records import TrialRecord
from autotune.watchdog.verdict import Verdict
from trainer.errors import InputError
from trainer.knobs import Knobs
from trainer.step.settings import fallback_keys, initial_knobs

SET, STOP = "user_set", "user_stop"


class Requests:
    """A request has been met once its incident is on record.

    A resume cuts back the incidents with the steps, so that whatever it loses is asked again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    @cached_property
    def _answers(self) -> list[Incident]:
        return [one for one in self._folder.read_incidents() if one.rule in (SET, STOP)]

    def answer_to(self, request: Steering) -> Incident | None:
        return next((a for a in self._answers if a.evidence["asked_at"] == request.at), None)

    def pending(self) -> list[Steering]:
        """A stop stays pending, since the run may die before it has written its result."""
        return [r for r in self._folder.read_steering() if r.stop or not self.answer_to(r)]

    @property
    def values(self) -> dict[str, Value]:
        return {name: value for one in self._answers for name, value in one.knobs_after.items()}

    def changes(self, config: RunConfig) -> list[str]:
        """What `set` has done, as further `changes`. Where both fell on one step, `config` won."""
        planned = {(change.step, change.key) for change in parse_changes(config.changes)}
        made = (
            Change(answer.step - 1, CONFIG_KEYS[name], value)
            for answer in filter(None, map(self.answer_to, self._folder.read_steering()))
            for name, value in answer.knobs_after.items()
        )
        return [str(c) for c in made if c.key in CHANGEABLE and (c.step, c.key) not in planned]

    def meet(self, request: Steering, step: int, knobs: Knobs, able: frozenset[str]) -> Action:
        """What to do between `step` and the next, by a trainer that can set the knobs in `able`."""
        rule, at = (STOP, step) if request.stop else (SET, step + 1)
        verdict = Verdict(rule, at, "note", "its user asked for it", {"asked_at": request.at})
        if request.stop:
            action = act(verdict, "stop", "stopped the run")
        elif beyond := sorted(request.knobs.keys() - able):
            action = note(verdict, f"changed nothing, as this trainer cannot change {beyond[0]}")
        else:
            values = {k: tuple(v) if isinstance(v, list) else v for k, v in request.knobs.items()}
            action = act(verdict, "adjust", "", knobs, values)
        self._answers.append(action.incident)
        return action


def with_changes(config: RunConfig, changes: list[str]) -> RunConfig:
    """Another trainer cannot follow a schedule, and starts from the last values."""
    values = (
        final_values({}, changes) if config.command else {"changes": [*config.changes, *changes]}
    )
    return with_values(config, values) if changes else config


def in_force(
    config: RunConfig, folder: RunFolder, ended: RunResult | TrialRecord | None
) -> dict[str, Value]:
    """The keys that anyone moved, with their values when the run ended or was last seen."""
    run = folder.forgiving()
    last = ended.steps if ended else max((one.step for one in run.read_metrics()), default=0)
    # After a step come its incidents, the checkpoint, `set` and `changes`, in that order.
    events = [
        (one.step - 1, 2, one.knobs_after) if one.rule == SET else (one.step, 0, one.knobs_after)
        for one in run.read_incidents()
        if one.action != "note" and (one.rule == SET or not ended)
    ]
    planned = [c for c in parse_changes(config.changes) if c.step < last and not config.command]
    events += [(c.step, 3, {CHANGEABLE[c.key]: c.value}) for c in planned]
    with suppress(InputError, OSError):
        if not ended and config.actor.lr != "auto" and (saved := run.checkpoints.read()):
            state = json.loads((run.checkpoints.trainer_path(saved) / "trainer.json").read_bytes())
            events.append((saved.step, 1, {"lr": state["progress"]["knobs"]["lr"]}))
    moved = {k: v for *_, made in sorted(events, key=lambda e: e[:2]) for k, v in made.items()}
    values = {config_key(config, CONFIG_KEYS[name]): as_value(moved[name]) for name in moved}
    if not ended:
        return values | fallback_keys(config, replace(initial_knobs(config), **moved))  # type: ignore[arg-type]
    # `settled` has what `set` asked for, even where `changes` replaced that later.
    asked = {config_key(config, CONFIG_KEYS[k]): v for k, v in Requests(run).values.items()}
    return values | {k: v for k, v in ended.settled.items() if (k, v) not in asked.items()}
