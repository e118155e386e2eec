"""What runs inside each Ray actor. Importing it does not import torch."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ray

from trainer.child import collect_seldom
from trainer.config import TrainerConfig
from trainer.errors import InputError
from trainer.interface import Learner
from trainer.parallel.shipping import Shipment, unpack

PROPERTIES = [name for name, member in vars(Learner).items() if isinstance(member, property)]
Meeting = Path | tuple[str, int]
Status = dict[str, object]
"""The learner's properties. They go with every reply, so that reading one costs no round trip."""


@dataclass(frozen=True)
class Key:
    """Stands for rollouts or a snapshot, which stay in the workers."""

    number: int


class Worker:
    def __init__(self, rank: int, bundle: dict[str, float]) -> None:
        collect_seldom()
        self._rank, self._bundle = rank, bundle
        self._kept: dict[Key, object] = {}

    @ray.method(concurrency_group="health")  # type: ignore[untyped-decorator]
    def host(self) -> str:
        """Runs on a thread of its own, so it also serves as the heartbeat."""
        address: str = ray.util.get_node_ip_address()
        return address

    def host_rendezvous(self, one_machine: bool) -> Meeting:
        if one_machine:
            return _scratch() / "rendezvous"
        from trainer.parallel.collective import serve_store

        self._store = serve_store(self.host())
        return self.host(), self._store.port

    def start(self, config: TrainerConfig, shipment: Shipment, meeting: Meeting) -> Status:
        gpu = self._bundle.get("GPU", 0) > 0
        if not gpu:  # Ray leaves every GPU in sight of an actor that asked for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        from trainer.inputs.setup import prepare
        from trainer.learner import LocalLearner
        from trainer.parallel.collective import DistributedGroup
        from trainer.parallel.layout import WeightLayout

        torch.set_num_threads(max(int(self._bundle.get("CPU", 1)), 1))
        config = unpack(shipment, config, _scratch())
        timeout_s = config.parallel.timeout_s
        group = DistributedGroup(self._rank, config.workers, meeting, self.host(), gpu, timeout_s)
        layout = WeightLayout(group)
        if config.strategy == "fsdp2":
            from trainer.parallel.sharded import ShardedLayout

            layout = ShardedLayout(group, gpu, config.parallel.offload)
        setup = prepare(config)
        self._learner = LocalLearner(config, setup, layout)
        weights = () if layout.sharded else self._learner.models.reference_checksum()
        if len(set(group.gather([(setup.digest, weights)]))) > 1:
            raise InputError(
                "The workers' machines hold different copies of the model or of the data. "
                "Point `model.path` and `data.*` at a folder that they share."
            )
        return self._status()

    def call(
        self, method: str, key: Key | None, forget: list[Key], *given: object, **options: object
    ) -> tuple[object, Status]:
        """With a `key`, the result stays here under it."""
        for dropped in forget:
            self._kept.pop(dropped, None)
        arguments = [self._kept[one] if isinstance(one, Key) else one for one in given]
        result = getattr(self._learner, method)(*arguments, **options)
        if key is not None:
            self._kept[key], result = result, None
        return result, self._status()

    def _status(self) -> Status:
        return {name: getattr(self._learner, name) for name in PROPERTIES}


def _scratch() -> Path:
    """A new folder inside Ray's own, so that it goes with the cluster if this process is killed."""
    return Path(tempfile.mkdtemp(prefix="autotune-", dir=ray.get_runtime_context().get_temp_dir()))
