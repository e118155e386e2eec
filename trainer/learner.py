"""The trainer: the whole of a run in one process, or one worker's part of it."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from trainer.algorithms.loading import load_estimator
from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.crowding import CrowdingWatch
from trainer.episodes.episode import Episode, Turn
from trainer.errors import InputError
from trainer.inputs.setup import Setup
from trainer.interface import Evaluation, Notice, Script, Split
from trainer.knobs import FALLBACK, Knobs
from trainer.models.evidence import Evidence
from trainer.parallel.group import Group, rows_of
from trainer.parallel.layout import WeightLayout
from trainer.rollout.replay import replay_notices
from trainer.state.checkpoints import read_checkpoint, write_checkpoint
from trainer.state.position import drawn
from trainer.state.snapshots import Snapshot, copy_tensors
from trainer.step.batch import Batch
from trainer.step.evaluate import Evaluator, forget_starts, went_well
from trainer.step.training_step import TrainingStep


class LocalLearner(TrainingStep):
    """Implements `trainer.interface.Learner`, which documents its methods."""

    def __init__(
        self, config: TrainerConfig, setup: Setup, layout: WeightLayout | None = None
    ) -> None:
        super().__init__(config, setup, layout or WeightLayout(Group()))
        on_cpu = self.models.policy.device.type == "cpu"
        self._crowding = CrowdingWatch() if on_cpu else None
        self._evaluator = Evaluator(config, setup, self.models, self.rollouts)
        self._reference_checksum = self.models.reference_checksum()
        self._start_checksum = self.models.policy_checksum()
        owners = self._optimizers.values()
        self.models.engine.start([p for owner in owners for p in owner.parameters.values()])
        if config.rollout.engine == "replay" and self._layout.group.rank == 0:
            self._notices += replay_notices(setup.train)

    @property
    def snapshot_bytes(self) -> int:
        weights = [p for one in self._optimizers.values() for p in one.parameters.values()]
        return 3 * sum(weight.numel() * weight.element_size() for weight in weights)

    def set_knobs(self, knobs: Knobs) -> None:
        algorithm = algorithm_named(knobs.algorithm)
        if algorithm.needs_critic and "critic" not in self._optimizers:
            raise InputError(f"This run has no critic, so it cannot turn to {algorithm.title}.")
        if knobs.algorithm not in self._estimators:
            self._estimators[knobs.algorithm] = load_estimator(knobs.algorithm)
        self._progress = replace(self._progress, knobs=knobs)

    def evaluate(self, split: Split) -> Evaluation:
        if self._optimizers["policy"].steps == 0 and self._has_starting_weights():
            # New adapters differ by seed, but change no output.
            adapter = self._start_checksum if self._config.model.adapter else None
            return self._evaluator.evaluate_start(split, (self._reference_checksum, adapter))
        return self._evaluator.evaluate(split)

    def _has_starting_weights(self) -> bool:
        return all(
            self._layout.group.gather([self.models.policy_checksum() == self._start_checksum])
        )

    def rescore(self, responses: Mapping[int, str]) -> tuple[float, ...]:
        val, said = self._setup.val, responses.items()
        return self._rescored(
            [Episode(val[at], [Turn((), (), None, True, text)]) for at, text in said]
        )

    def rescore_extremes(self, batch: Batch) -> tuple[float, ...]:
        rewards_B = batch.rewards_B
        rows = rewards_B.nan_to_num(math.inf).argmin(), rewards_B.nan_to_num(-math.inf).argmax()
        return self._rescored([copy(batch.episodes[int(row)]) for row in rows])

    def _rescored(self, episodes: list[Episode]) -> tuple[float, ...]:
        scored = () if self._setup.stage else self.rollouts.score(episodes)
        return tuple(one.reward for one in scored)

    def replay(self, scripts: Mapping[int, Script]) -> float:
        prompts = [self._setup.val[number] for number in scripts]
        return fmean(
            not went_well(one) for one in self.rollouts.perform(prompts, [*scripts.values()])
        )

    def general_perplexity(self) -> float | None:
        return self._evaluator.general_perplexity()

    def forget_start(self) -> None:
        forget_starts()

    def snapshot(self, *, weights_only: bool = False) -> Snapshot:
        live = self._live()
        return (live.without_moments() if weights_only else live).copied_to_host()

    def restore(self, snapshot: Snapshot) -> None:
        copy_tensors(snapshot.tensors, self._live().tensors)
        for name, optimizer in self._optimizers.items():
            optimizer.restored(snapshot.optimizer_steps[name], weights_only=snapshot.weights_only)
        self._progress = snapshot.progress
        # The checkpoint may be that of another algorithm, or name a file that has since moved.
        if "critic" not in self._optimizers:
            self.set_knobs(replace(self.knobs, algorithm=self._config.algorithm, critic_lr=None))
        elif self.knobs.algorithm != FALLBACK:
            self.set_knobs(replace(self.knobs, algorithm=self._config.algorithm))
        self.models.engine.weights_changed()

    def save(self, folder: Path, snapshot: Snapshot | None = None) -> None:
        state, position = snapshot or self._live(), self._position
        write_checkpoint(folder, state, position, self._layout.group)
        if self._layout.group.rank == 0 and snapshot is None:
            Evidence(self.models.policy.base_checksum).write(folder)
            self._write_history(folder)

    def load(self, folder: Path) -> None:
        state, position = read_checkpoint(folder, self._shapes(), self._layout.group)
        self.restore(state)
        self._position = position

    def load_snapshot(self, folder: Path) -> Snapshot:
        return read_checkpoint(folder, self._shapes(), self._layout.group)[0]

    def _live(self) -> Snapshot:
        """The state itself, not a copy."""
        owners = self._optimizers.items()
        tensors = {f"{owner}/{k}": v for owner, one in owners for k, v in one.tensors.items()}
        return Snapshot(tensors, {owner: one.steps for owner, one in owners}, self._progress)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        owners = self._optimizers.items()
        return {f"{owner}/{k}": v for owner, one in owners for k, v in one.shapes.items()}

    def take_notices(self) -> list[Notice]:
        notices = self._layout.group.gather([*self.models.engine.take_notices(), *self._notices])
        self._notices.clear()
        return notices

    def reference_intact(self) -> bool:
        intact = self.models.reference_checksum() == self._reference_checksum
        return all(self._layout.group.gather([intact]))

    def save_model(self, folder: Path) -> None:
        policy, first, state = self.models.policy, self._layout.group.rank == 0, {}
        # Weights that FSDP2 gathers for itself are rounded to the precision of the products.
        for name, weight in policy.named_parameters().items() if self._layout.sharded else ():
            whole = self._layout.gathered(weight)
            if first:
                state[name] = whole.cpu()
        if first:
            policy.save(folder, state or None)
            self._setup.tokenizer.save_pretrained(folder)
            self._write_history(folder)

    def _write_history(self, folder: Path) -> None:
        setup, seen = self._setup, self._setup.train_marks
        if self._config.rollout.engine != "replay":  # which draws groups of rows
            seen = seen[drawn(self._position, len(setup.train), self._config.order_seed)]
        setup.history.adding(trained=seen).write(folder)

    def load_model(self, folder: Path, policy_step: int = 0) -> None:
        group, live = self._layout.group, self._live()
        saved = {
            f"policy/weight/{name}": weight[rows_of(len(weight), group.rank, group.size)]
            for name, weight in self.models.policy.read(folder).items()
        }
        progress = replace(self._progress, policy_step=policy_step)
        self.restore(replace(live, tensors=saved, progress=progress))

    def close(self) -> None:
        if self._crowding:
            self._crowding.stop()
        self.models.engine.close()
