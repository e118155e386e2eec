"""A learner whose every method runs on all of its workers at once."""

import itertools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from trainer.config import TrainerConfig
from trainer.errors import WorkerLost
from trainer.interface import Evaluation, Knobs, Notice, Split
from trainer.parallel.actors import Crew
from trainer.parallel.shipping import pack
from trainer.parallel.worker import Call, Job, Key, Status
from trainer.signals import Signals


class Coordinator:
    """Implements `trainer.interface.Learner`. It holds no weights, and does not import torch."""

    def __init__(self, config: TrainerConfig) -> None:
        # The workers need not know whatever subclass the caller has.
        config = TrainerConfig(**{key: getattr(config, key) for key in TrainerConfig.model_fields})
        shipment = pack(config.reward)
        self._numbers = itertools.count()
        self._dropped: list[int] = []
        self._crew = crew = Crew(config)
        try:
            one_machine = crew.on_one_machine()
            meeting = crew.wait([crew.actors[0].host_rendezvous.remote(one_machine)], "start")[0]
            job = Job(config, shipment, crew.threads, crew.gpu)
            calls = [one.start.remote(job, rank, meeting) for rank, one in enumerate(crew.actors)]
            self._status: Status = crew.wait(calls, "start")[0]
        except BaseException:
            crew.close()
            raise

    @property
    def total_steps(self) -> int:
        return self._status.total_steps

    @property
    def policy_step(self) -> int:
        return self._status.policy_step

    @property
    def knobs(self) -> Knobs:
        return self._status.knobs

    @property
    def snapshot_bytes(self) -> int:
        return self._status.snapshot_bytes

    def set_knobs(self, knobs: Knobs) -> None:
        self._call("set_knobs", knobs)

    def collect(self) -> Key:
        return self._keep("collect")

    def inspect(self, rollouts: Key) -> Signals:
        return cast(Signals, self._call("inspect", rollouts))

    def update(
        self, rollouts: Key, *, measure_kl: bool = False, stop_kl: float | None = None
    ) -> Signals:
        return cast(Signals, self._call("update", rollouts, measure_kl=measure_kl, stop_kl=stop_kl))

    def evaluate(self, split: Split) -> Evaluation:
        return cast(Evaluation, self._call("evaluate", split))

    def rescore(self, responses: Mapping[int, str]) -> tuple[float, ...]:
        return cast(tuple[float, ...], self._call("rescore", dict(responses)))

    def snapshot(self) -> Key:
        return self._keep("snapshot")

    def restore(self, snapshot: Key) -> None:
        self._call("restore", snapshot)

    def save(self, folder: Path, snapshot: Key | None = None) -> None:
        self._call("save", folder.absolute(), snapshot)

    def load(self, folder: Path) -> None:
        self._call("load", folder.absolute())

    def load_snapshot(self, folder: Path) -> Key:
        return self._keep("load_snapshot", folder.absolute())

    def take_notices(self) -> list[Notice]:
        return cast(list[Notice], self._call("take_notices"))

    def reference_intact(self) -> bool:
        return cast(bool, self._call("reference_intact"))

    def save_model(self, folder: Path) -> None:
        self._call("save_model", folder.absolute())

    def close(self) -> None:
        self._crew.close()

    def _keep(self, method: str, *arguments: object) -> Key:
        """The workers free what a key stands for once the caller has dropped it."""
        key = Key(next(self._numbers))
        self._call(method, *arguments, keep_as=key)
        weakref.finalize(key, self._dropped.append, key.number)
        return key

    def _call(
        self, method: str, *arguments: object, keep_as: Key | None = None, **options: Any
    ) -> object:
        if not self._crew.actors:
            raise WorkerLost("The workers have been stopped.")
        forget = [Key(self._dropped.pop()) for _ in range(len(self._dropped))]
        call = Call(method, arguments, options, keep_as, forget)
        replies = self._crew.wait([one.call.remote(call) for one in self._crew.actors], method)
        result, self._status = replies[0]
        return result
