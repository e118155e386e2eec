"""One process of a DDP run that undoes steps and rolls back: `replica OUT RANK_WITHOUT_DISK`."""

import os
import sys
from pathlib import Path

import torch

from autotune import AutopilotCallback
from autotune.run import snapshots
from tests.drivers.support import before_steps, grpo_trainer, ruin


def main(out, cramped):
    rank = os.environ["RANK"]
    if rank == cramped:
        snapshots.disk_room = lambda _: 0
    changes = {"learning_rate": 3e-2, "max_steps": 30, "per_device_train_batch_size": 64}
    trainer = grpo_trainer(out, ddp_backend="gloo", **changes)
    # Snapshots go to disk, and count as large and slow.
    snapshots._MOST_TIME, snapshots._TIMED_ABOVE_GB = 1e-4, 1e-9
    callback = AutopilotCallback(trainer, {"watchdog.snapshots.memory_gb": 1e-9})
    trainer.add_callback(callback)
    seen = {}

    def work(step, model):
        seen["every_steps"] = callback._loop._snapshots.every_steps
        if step == 15:
            ruin(model)

    before_steps(trainer, work).train()
    moments = [moment for own in trainer.optimizer.state.values() for moment in own.values()]
    seen["state"] = torch.cat(
        [t.detach().flatten() for t in (*trainer.model.parameters(), *moments)]
    )
    torch.save(seen, Path(out, f"{rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
