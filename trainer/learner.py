"""The trainer: the whole of a run in one process, or one worker's part of it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.errors import InputError
from trainer.inputs.setup import Setup
from trainer.interface import Evaluation, Knobs, Notice, Split
from trainer.parallel.group import Group
from trainer.parallel.layout import Layout
from trainer.rollout.replay import replay_notices
from trainer.signals import Signals
from trainer.state.checkpoints import read_checkpoint, write_checkpoint
from trainer.state.snapshots import Snapshot, SnapshotTaker, copy_tensors
from trainer.step.batch import Batch
from trainer.step.evaluate import Evaluator
from trainer.step.models import Models
from trainer.step.out_of_memory import Retrier
from trainer.step.score import Scoring
from trainer.step.training_step import TrainingStep


class LocalLearner:
    """Implements `trainer.interface.Learner`, which documents its methods."""

    def __init__(self, config: TrainerConfig, setup: Setup, layout: Layout | None = None) -> None:
        self._config = config
        self._setup = setup
        self._layout = layout or Layout(Group())
        self._notices: list[Notice] = []
        retrier = Retrier(self._notices)
        self.models = Models(config, setup, self._layout, retrier)
        scoring = Scoring(self._layout.group, self._notices)
        self._step = TrainingStep(config, setup, self.models, scoring, retrier)
        self._optimizers = self._step.updater.optimizers
        self._evaluator = Evaluator(config, setup, self.models, scoring)
        self._snapshots = SnapshotTaker()
        self._reference_checksum = self.models.reference_checksum()
        if config.rollout.engine == "replay" and self._layout.group.rank == 0:
            self._notices += replay_notices(setup.train)

    @property
    def total_steps(self) -> int:
        return self._step.total_steps

    @property
    def policy_step(self) -> int:
        return self._step.progress.policy_step

    @property
    def knobs(self) -> Knobs:
        return self._step.progress.knobs

    @property
    def snapshot_bytes(self) -> int:
        weights = [p for one in self._optimizers.values() for p in one.parameters.values()]
        return 3 * sum(weight.numel() * weight.element_size() for weight in weights)

    def set_knobs(self, knobs: Knobs) -> None:
        algorithm = algorithm_named(knobs.algorithm)
        if algorithm.needs_critic and "critic" not in self._optimizers:
            raise InputError(f"This run has no critic, so it cannot turn to {algorithm.title}.")
        self._step.progress = replace(self._step.progress, knobs=knobs)

    def collect(self) -> Batch:
        return self._step.collect()

    def inspect(self, batch: Batch) -> Signals:
        return self._step.report(batch.signals, self._step.settings())

    def update(
        self, batch: Batch, *, measure_kl: bool = False, stop_kl: float | None = None
    ) -> Signals:
        return self._step.learn(batch, measure_kl, stop_kl)

    def evaluate(self, split: Split) -> Evaluation:
        if self._optimizers["policy"].steps == 0 and self.models.policy_is_finite():
            return self._evaluator.evaluate_start(split, self._reference_checksum)
        return self._evaluator.evaluate(split)

    def rescore(self, responses: Mapping[int, str]) -> tuple[float, ...]:
        prompts = [self._setup.val[number] for number in responses]
        unreported = Scoring(self._layout.group, [])
        return tuple(unreported(self._setup.reward, prompts, list(responses.values())))

    def snapshot(self) -> Snapshot:
        return self._snapshots.take(self._live())

    def restore(self, snapshot: Snapshot) -> None:
        copy_tensors(snapshot.tensors, self._live().tensors)
        for name, optimizer in self._optimizers.items():
            optimizer.restored(snapshot.optimizer_steps[name])
        self._step.progress = snapshot.progress
        if "critic" not in self._optimizers:  # The checkpoint may be that of a PPO run.
            self.set_knobs(replace(self.knobs, algorithm=self._config.algorithm, critic_lr=None))
        self.models.weights_changed()

    def save(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        state, position = snapshot or self._live(), self._step.position
        write_checkpoint(folder, state, position, self._layout.group)

    def load(self, folder: Path) -> None:
        state, position = read_checkpoint(folder, self._shapes(), self._layout.group)
        self.restore(state)
        self._step.position = position

    def load_snapshot(self, folder: Path) -> Snapshot:
        return read_checkpoint(folder, self._shapes(), self._layout.group)[0]

    def _live(self) -> Snapshot:
        """The state itself, not a copy."""
        owners = self._optimizers.items()
        tensors = {f"{owner}/{k}": v for owner, one in owners for k, v in one.tensors.items()}
        return Snapshot(tensors, {owner: one.steps for owner, one in owners}, self._step.progress)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        owners = self._optimizers.items()
        return {f"{owner}/{k}": v for owner, one in owners for k, v in one.shapes.items()}

    def take_notices(self) -> list[Notice]:
        notices = self._layout.group.gather(self._notices)
        self._notices.clear()
        return notices

    def reference_intact(self) -> bool:
        intact = self.models.reference_checksum() == self._reference_checksum
        return all(self._layout.group.gather([intact]))

    def save_model(self, folder: Path) -> None:
        policy = self.models.policy
        with self._layout.whole(policy.network):
            if self._layout.group.rank == 0:
                # Asking a sharded model for its `state_dict` would shard it again.
                policy.save(folder, policy.named_parameters() if self._layout.sharded else None)
                self._setup.tokenizer.save_pretrained(folder)

    def close(self) -> None:
        self.models.close()
