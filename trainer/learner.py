"""The trainer: the whole of a run in one process, or one worker's part of it."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainer.algorithms.advantages import explained_variance
from trainer.algorithms.controllers import control
from trainer.config import TrainerConfig
from trainer.errors import InputError
from trainer.inputs.setup import Setup
from trainer.interface import Evaluation, Knobs, Notice, Split
from trainer.parallel.group import Group
from trainer.parallel.layout import Layout
from trainer.rollout.replay import replay_notices
from trainer.signals import Signals
from trainer.state.checkpoints import read_checkpoint, write_checkpoint
from trainer.state.snapshots import Progress, Snapshot, SnapshotTaker, copy_tensors
from trainer.step.batch import Rollouts
from trainer.step.collect import Collector
from trainer.step.evaluate import Evaluator
from trainer.step.models import Networks
from trainer.step.out_of_memory import Retrier
from trainer.step.score import Scoring
from trainer.step.settings import StepSettings, initial_knobs, step_settings
from trainer.step.targets import grpo_targets, ppo_targets, reference_kl, shaped_rewards
from trainer.step.update import Updater


class LocalLearner:
    """Implements `trainer.interface.Learner`, which documents its methods."""

    def __init__(self, config: TrainerConfig, setup: Setup, layout: Layout | None = None) -> None:
        self._config = config
        self._setup = setup
        self._layout = layout or Layout(Group())
        self._notices: list[Notice] = []
        self._retrier = Retrier(self._notices)
        self.networks = Networks(config, setup, self._layout, self._retrier)
        scoring = Scoring(self._layout.group, self._notices)
        self._collector = Collector(config, setup, self.networks, scoring)
        self._updater = Updater(config, self.networks, self._retrier)
        self._evaluator = Evaluator(config, setup, self.networks, scoring)
        self._snapshots = SnapshotTaker()
        self._progress = Progress(initial_knobs(config))
        self._reference_checksum = self.networks.reference_checksum()
        self._collect_seconds = 0.0
        if config.rollout.engine == "replay" and self._layout.group.rank == 0:
            self._notices += replay_notices(setup.train)

    @property
    def total_steps(self) -> int:
        if self._config.epochs is None:
            return self._config.steps
        return self._config.epochs * max(len(self._setup.train) // self._config.data.batch_size, 1)

    @property
    def policy_step(self) -> int:
        return self._progress.policy_step

    @property
    def knobs(self) -> Knobs:
        return self._progress.knobs

    @property
    def snapshot_bytes(self) -> int:
        optimizers = self._updater.optimizers.values()
        return 3 * sum(
            p.numel() * p.element_size() for o in optimizers for p in o.parameters.values()
        )

    def set_knobs(self, knobs: Knobs) -> None:
        if knobs.algorithm == "ppo" and self._config.algorithm != "ppo":
            raise InputError("A run that started as GRPO has no critic, so it cannot turn to PPO.")
        self._progress = replace(self._progress, knobs=knobs)

    def collect(self) -> Rollouts:
        started = time.perf_counter()
        rollouts = self._collector.collect()
        self._collect_seconds = time.perf_counter() - started
        return rollouts

    def inspect(self, rollouts: Rollouts) -> Signals:
        return self._labelled(rollouts.signals, self._settings())

    def update(
        self, rollouts: Rollouts, *, measure_kl: bool = False, stop_kl: float | None = None
    ) -> Signals:
        started = time.perf_counter()
        settings = self._settings()
        batch = rollouts.scored()
        signals = batch.signals
        if len(batch.sequences):
            signals = self._learn(batch, settings, stop_kl)
            if settings.train_policy and (measure_kl or stop_kl is not None):
                signals = replace(signals, update_kl=self._updater.measure_kl(batch))
        self._finish_step(rollouts, settings)
        failures = sum(self._layout.group.gather([self._retrier.take_failures()]))
        seconds = self._collect_seconds + time.perf_counter() - started
        self._collect_seconds = 0.0
        signals = replace(signals, allocation_failures=failures, step_seconds=seconds)
        return self._labelled(signals, settings)

    def _learn(self, batch: Rollouts, settings: StepSettings, stop_kl: float | None) -> Signals:
        config, mask_BT = self._config, batch.sequences.mask_BT
        rewards_BT, moments = shaped_rewards(batch, config, settings, self._progress.reward_moments)
        self._progress = replace(self._progress, reward_moments=moments)
        if settings.knobs.algorithm == "grpo":
            targets = grpo_targets(rewards_BT, batch.groups_B, config.advantage)
            return self._updater.update(batch, targets, settings, stop_kl)
        values_BT = self.networks.values(batch.sequences)
        targets = ppo_targets(rewards_BT, values_BT, mask_BT, config.advantage)
        explained = explained_variance(values_BT[mask_BT], targets.returns_BT[mask_BT])
        signals = self._updater.update(batch, targets, settings, stop_kl)
        return replace(signals, explained_variance=explained)

    def _finish_step(self, rollouts: Rollouts, settings: StepSettings) -> None:
        progress, knobs = self._progress, settings.knobs
        kl_B = reference_kl(rollouts, settings).sum(1) / rollouts.sequences.mask_BT.sum(1)
        # Stored responses are not the policy's: for them, only the weighted estimate means much.
        replayed = rollouts.signals.kl if self._config.rollout.engine == "replay" else None
        coef, average = control(
            knobs.kl_controller,
            knobs.kl_coef,
            progress.kl_average,
            kl=float(kl_B.mean()) if replayed is None else replayed,
            target=settings.kl_target,
            responses=len(kl_B),
            config=self._config.kl,
        )
        self._progress = replace(
            progress,
            knobs=replace(knobs, kl_coef=coef),
            kl_average=average,
            policy_step=progress.policy_step + 1,
        )

    def _settings(self) -> StepSettings:
        return step_settings(self._config, self.knobs, self.policy_step, self.total_steps)

    def _labelled(self, signals: Signals, settings: StepSettings) -> Signals:
        return replace(
            signals,
            step=self.policy_step,
            policy_step=self.policy_step,
            lr=settings.lr,
            kl_coef=settings.kl_coef,
            kl_target=settings.kl_target,
        )

    def evaluate(self, split: Split) -> Evaluation:
        if self._updater.optimizers["policy"].steps == 0 and self.networks.policy_is_finite():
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
        for name, optimizer in self._updater.optimizers.items():
            optimizer.restored(snapshot.optimizer_steps[name])
        self._progress = snapshot.progress
        if self._config.algorithm == "grpo":  # The checkpoint may be that of a PPO run.
            self.set_knobs(replace(self.knobs, algorithm="grpo", critic_lr=None))
        self.networks.weights_changed()

    def save(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        state, position = snapshot or self._live(), self._collector.position
        write_checkpoint(folder, state, position, self._layout.group)

    def load(self, folder: Path) -> None:
        state, position = read_checkpoint(folder, self._shapes(), self._layout.group)
        self.restore(state)
        self._collector.position = position

    def load_snapshot(self, folder: Path) -> Snapshot:
        return read_checkpoint(folder, self._shapes(), self._layout.group)[0]

    def _live(self) -> Snapshot:
        """The state itself, not a copy."""
        optimizers = self._updater.optimizers
        tensors = {
            f"{owner}/{name}": tensor
            for owner, optimizer in optimizers.items()
            for name, tensor in optimizer.tensors.items()
        }
        steps = {owner: optimizer.steps for owner, optimizer in optimizers.items()}
        return Snapshot(tensors, steps, self._progress)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{owner}/{name}": shape
            for owner, optimizer in self._updater.optimizers.items()
            for name, shape in optimizer.shapes.items()
        }

    def take_notices(self) -> list[Notice]:
        notices = self._layout.group.gather(self._notices)
        self._notices.clear()
        return notices

    def reference_intact(self) -> bool:
        intact = self.networks.reference_checksum() == self._reference_checksum
        return all(self._layout.group.gather([intact]))

    def save_model(self, folder: Path) -> None:
        policy = self.networks.policy
        with self._layout.whole(policy.network):
            if self._layout.group.rank == 0:
                # Asking a sharded model for its `state_dict` would shard it again.
                policy.save(folder, policy.named_parameters() if self._layout.sharded else None)
                self._setup.tokenizer.save_pretrained(folder)

    def close(self) -> None:
        self.networks.close()
