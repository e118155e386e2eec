"""A learner whose every method runs on all of its workers at once."""

import itertools
import weakref
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config import TrainerConfig
from trainer.errors import WorkerLost
from trainer.interface import Learner
from trainer.parallel.actors import WorkerPool
from trainer.parallel.shipping import pack
from trainer.parallel.worker import PROPERTIES, Key, Status

# These results stay in the workers, until the caller drops the key that stands for them.
_KEPT_RESULTS = ("collect", "snapshot", "load_snapshot")


class Coordinator:
    """Implements `trainer.interface.Learner`. It holds no weights, and does not import torch."""

    def __init__(self, config: TrainerConfig) -> None:
        # The workers need not know whatever subclass the caller has.
        config = TrainerConfig(**{key: getattr(config, key) for key in TrainerConfig.model_fields})
        shipment = pack(config)
        self._numbers = itertools.count()
        self._dropped: list[int] = []
        self._pool = pool = WorkerPool(config)
        try:
            one_machine = pool.on_one_machine()
            meeting = pool.wait([pool.actors[0].host_rendezvous.remote(one_machine)], "start")[0]
            calls = [one.start.remote(config, shipment, meeting) for one in pool.actors]
            self._status: Status = pool.wait(calls, "start")[0]
        except BaseException:
            pool.close()
            raise

    def __getattr__(self, name: str) -> Any:
        """A learner's properties are mirrored here, and its methods run on the workers."""
        if name.startswith("_") or not hasattr(Learner, name):
            raise AttributeError(name)
        return self._status[name] if name in PROPERTIES else partial(self._call, name)

    def close(self) -> None:
        self._pool.close()

    def _call(self, method: str, *arguments: object, **options: object) -> object:
        if not self._pool.actors:
            raise WorkerLost("The workers have been stopped.")
        key = Key(next(self._numbers)) if method in _KEPT_RESULTS else None
        forget = [Key(self._dropped.pop()) for _ in range(len(self._dropped))]
        # The workers have another working directory.
        sent = [one.absolute() if isinstance(one, Path) else one for one in arguments]
        actors = self._pool.actors
        calls = [one.call.remote(method, key, forget, *sent, **options) for one in actors]
        result, self._status = self._pool.wait(calls, method)[0]
        if key is None:
            return result
        weakref.finalize(key, self._dropped.append, key.number)
        return key
