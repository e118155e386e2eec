"""Settings under `parallel`."""

from pydantic import NonNegativeInt, PositiveFloat

from trainer.section import Section


class ParallelConfig(Section):
    offload: bool = False
    """With `fsdp2`, keep weights, gradients and optimizer state in the host's memory."""
    timeout_s: PositiveFloat = 1800
    """Workers count as hung when their start, or one sampling, update or save, takes longer."""
    heartbeat_s: PositiveFloat = 60
    """A worker counts as hung when its process does not answer for this long."""
    placement_timeout_s: PositiveFloat = 300
    """How long to wait for the cluster to find room for the workers."""
    max_restarts: NonNegativeInt = 3
    """Times that a run restarts from its last checkpoint after losing a worker."""
