"""What runs inside each Ray actor. Importing it does not import torch."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray

from trainer.config import TrainerConfig
from trainer.errors import InputError
from trainer.interface import Learner
from trainer.parallel.shipping import Shipment, unpack

PROPERTIES = [name for name, member in vars(Learner).items() if isinstance(member, property)]
Status = dict[str, object]
"""The learner's properties. They go with every reply, so that reading one costs no round trip."""


@dataclass(frozen=True)
class Key:
    """Stands for rollouts or a snapshot, which stay in the workers."""

    number: int


@dataclass(frozen=True)
class Call:
    method: str
    arguments: Sequence[object]
    options: Mapping[str, object]
    keep_as: Key | None
    """If set, the result stays in the worker under this key."""
    forget: Sequence[Key]


@dataclass(frozen=True)
class WorkerConfig:
    config: TrainerConfig
    shipment: Shipment
    threads: int
    gpu: bool


class Worker:
    def __init__(self) -> None:
        self._kept: dict[Key, object] = {}

    @ray.method(concurrency_group="health")  # type: ignore[untyped-decorator]
    def host(self) -> str:
        """Runs on a thread of its own, so it also serves as the heartbeat."""
        address: str = ray.util.get_node_ip_address()
        return address

    def host_rendezvous(self, one_machine: bool) -> Path | tuple[str, int]:
        if one_machine:
            return _scratch() / "rendezvous"
        from trainer.parallel.collective import serve_store

        self._store = serve_store(self.host())
        return self.host(), self._store.port

    def start(self, settings: WorkerConfig, rank: int, meeting: Path | tuple[str, int]) -> Status:
        if not settings.gpu:  # Ray leaves every GPU in sight of an actor that asked for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        from trainer.inputs.setup import prepare
        from trainer.learner import LocalLearner
        from trainer.parallel.collective import DistributedGroup
        from trainer.parallel.layout import WeightLayout

        torch.set_num_threads(settings.threads)
        config = unpack(settings.shipment, settings.config, _scratch())
        timeout_s = config.parallel.timeout_s
        group = DistributedGroup(
            rank, config.workers, meeting, self.host(), settings.gpu, timeout_s
        )
        layout = WeightLayout(group)
        if config.strategy == "fsdp2":
            from trainer.parallel.sharded import ShardedLayout

            layout = ShardedLayout(group, settings.gpu, config.parallel.offload)
        setup = prepare(config)
        self._learner = LocalLearner(config, setup, layout)
        weights = () if layout.sharded else self._learner.models.reference_checksum()
        if len(set(group.gather([(setup.digest, weights)]))) > 1:
            raise InputError(
                "The workers' machines hold different copies of the model or of the data. "
                "Point `model.path` and `data.*` at a folder that they share."
            )
        return self._status()

    def call(self, call: Call) -> tuple[object, Status]:
        for key in call.forget:
            self._kept.pop(key, None)
        arguments = [self._kept[one] if isinstance(one, Key) else one for one in call.arguments]
        result = getattr(self._learner, call.method)(*arguments, **call.options)
        if call.keep_as is not None:
            self._kept[call.keep_as], result = result, None
        return result, self._status()

    def _status(self) -> Status:
        return {name: getattr(self._learner, name) for name in PROPERTIES}


def _scratch() -> Path:
    """A new folder inside Ray's own, so that it goes with the cluster if this process is killed."""
    return Path(tempfile.mkdtemp(prefix="autotune-", dir=ray.get_runtime_context().get_temp_dir()))
