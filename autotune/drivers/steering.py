"""What `autotune set` and `autotune stop` have asked of a run, through its folder."""

from functools import cached_property

from autotune.pilot.actions import Action, act, note
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, Steering, Value
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs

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
