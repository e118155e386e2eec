"""Population training: after each generation, the worst members take over from the best.

A member inherits its donor's checkpoint and schedule, and then changes the values that can
change during a run. The winner's config therefore repeats it from step 0.
"""

import math
import random
from dataclasses import dataclass

from autotune.config.changes import KNOBS, Change, final_values
from autotune.run.steering import Requests
from autotune.search import pb2
from autotune.search.pruning import Validation
from autotune.search.study import Study
from autotune.store.ranges import Range
from autotune.store.run_records import Value
from autotune.store.study_records import Generations, Handover, Stretch, TrialRecord

_RESAMPLE = 0.25
_NUDGE = 0.1
"""PBT moves a value by this share of its range."""


@dataclass(frozen=True)
class _Member:
    trial: TrialRecord
    step: int
    """That of its checkpoint, which a retry may have taken past its last validation."""
    check: Validation
    start: float
    """The score with which it began this generation."""

    @property
    def values(self) -> dict[str, Value]:
        return final_values(self.trial.params, self.trial.changes)


def pause_at(study: Study, trial: TrialRecord) -> float | None:
    """The share of its run at which a trial next waits for the others."""
    generations = study.plan.settings.population.generations
    unpaused = trial.baseline or trial.chosen
    if not study.plan.has_population or unpaused or trial.generation + 1 >= generations:
        return None
    return (trial.generation + 1) / generations


def exchange(study: Study) -> None:
    """End the generation of the members that are furthest behind. All of them must be paused."""
    generation = min(trial.generation for trial in study.running)
    history = study.folder.read_generations().stretches
    members = [_member(study, t, history) for t in study.running if t.generation == generation]
    members.sort(key=lambda m: (m.check.problem is not None, -_number(m.check.score)))
    draw = random.Random(f"{study.plan.space.base.seed}/{generation}")
    donors = _donors(members, study.plan.settings.population.replace, draw)
    history = history + [_stretch(m, donors.get(m.trial.number, m)) for m in members]
    handovers = []
    busy = [m.values for m in members if m.trial.number not in donors]
    for member in members:
        update: dict[str, object] = {"generation": generation + 1}
        if donor := donors.get(member.trial.number):
            values = _explore(study, donor, history, busy, draw)
            busy.append(values)
            update |= {"params": donor.trial.params, "changes": _schedule(donor, values)}
        trial = member.trial.model_copy(update=update)
        handovers.append(Handover(trial=trial, donor=donor.trial.number if donor else None))
    study.folder.write_generations(Generations(stretches=history, pending=handovers))
    hand_over(study)


def hand_over(study: Study) -> None:
    """Carry out the exchange that was decided last. Doing so twice does no harm."""
    generations = study.folder.read_generations()
    if not generations.pending:
        return
    for handover in generations.pending:
        if handover.donor is not None:
            heir = study.folder.run(handover.trial.number)
            study.folder.run(handover.donor).checkpoints.copy_to(heir.checkpoints)
            heir.write_steering(Requests(heir).pending())  # The rest went with its old weights.
        study.update(handover.trial)
    study.folder.write_generations(Generations(stretches=generations.stretches))


def _member(study: Study, trial: TrialRecord, history: list[Stretch]) -> _Member:
    run = study.folder.run(trial.number)
    metrics = run.read_metrics()
    checks = [c for signals in metrics if (c := Validation.of(run, signals, study.plan.settings))]
    carried = [stretch.carried for stretch in history if stretch.number == trial.number]
    start = carried[-1] if carried else _number(checks[0].score)
    return _Member(study.steered(trial), metrics[-1].step, checks[-1], start)


def _donors(members: list[_Member], share: float, draw: random.Random) -> dict[int, _Member]:
    """For each member that is replaced, by number, the one that replaces it."""
    count = max(1, round(share * len(members)))
    leaders = [member for member in members[:count] if not member.check.problem]
    donors = {}
    for place, member in enumerate(members[count:], start=count):
        # A run whose length depends on its batch size pauses at another step.
        peers = [leader for leader in leaders if leader.check.step == member.check.step]
        if peers and (member.check.problem or place >= len(members) - count):
            donors[member.trial.number] = draw.choice(peers)
    return donors


def _stretch(member: _Member, heir: _Member) -> Stretch:
    return Stretch(
        generation=member.trial.generation,
        number=member.trial.number,
        values=member.values,
        gain=None if member.check.problem else member.check.score - member.start,
        carried=_number(heir.check.score),
    )


def _explore(
    study: Study,
    donor: _Member,
    history: list[Stretch],
    busy: list[dict[str, Value]],
    draw: random.Random,
) -> dict[str, Value]:
    free = {key: p for key, p in study.plan.space.parameters.items() if key in KNOBS}
    if study.plan.settings.scheduler == "pb2":
        return pb2.choose(free, history, busy, donor.trial.generation + 1, draw)
    return {key: mutate(parameter, donor.values[key], draw) for key, parameter in free.items()}


def mutate(parameter: Range, value: Value, draw: random.Random) -> Value:
    """A neighbour of `value` or, now and then, any value. Never one outside the range."""
    place = parameter.place(value)
    if place is None or draw.random() < _RESAMPLE:
        return parameter.at(draw.random())
    nudge = max(_NUDGE, 1 / (parameter.levels or math.inf))
    return parameter.at(place + draw.choice((-nudge, nudge)))


def _schedule(donor: _Member, values: dict[str, Value]) -> list[str]:
    return donor.trial.changes + [
        str(Change(donor.step, key, value))
        for key, value in values.items()
        if isinstance(value, int | float) and value != donor.values[key]
    ]


def _number(score: float) -> float:
    return score if math.isfinite(score) else 0.0
