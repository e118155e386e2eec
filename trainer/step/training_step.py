"""One training step, top to bottom: roll out, score, estimate advantages, update, report.

It comes in two halves, so that a driver can refuse a batch's rewards or try its update again.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from trainer.algorithms.base import AdvantageInputs
from trainer.algorithms.importance import truncated_weights
from trainer.algorithms.kl import steadiest_kl
from trainer.algorithms.loading import load_estimator
from trainer.algorithms.registry import in_file
from trainer.algorithms.statistics import explained_variance
from trainer.config import TrainerConfig
from trainer.inputs.setup import Setup, final_state
from trainer.interface import Notice, TrainingResponse
from trainer.knobs import FALLBACK, Knobs
from trainer.parallel.layout import WeightLayout
from trainer.rollout.replay import replay
from trainer.signals import Signals
from trainer.state.position import Position, Stream, next_batch, uniforms
from trainer.state.snapshots import ScalarState
from trainer.step.batch import Attempts, Batch, Targets, refilled, thinned
from trainer.step.control import adapted, held
from trainer.step.measures import diversity, policy_signals, repetition, reward_signals
from trainer.step.models import Models
from trainer.step.out_of_memory import Retrier
from trainer.step.rollout import Rollouts
from trainer.step.score import penalized, shaped_rewards
from trainer.step.settings import StepSettings, initial_knobs, step_settings
from trainer.step.update import Updater


class TrainingStep:
    """The methods of a `Learner` that train. `LocalLearner` adds evaluation and saving."""

    def __init__(self, config: TrainerConfig, setup: Setup, layout: WeightLayout) -> None:
        self._config, self._setup, self._layout = config, setup, layout
        self._estimators = {name: load_estimator(name) for name in (config.algorithm, FALLBACK)}
        self._notices: list[Notice] = []
        self._retrier = Retrier(self._notices)
        self.models = Models(config, setup, layout, self._retrier)
        self.rollouts = Rollouts(config, setup, self.models.engine, layout.group, self._notices)
        self._updater = Updater(config, self.models, self._retrier)
        self._optimizers = self._updater.optimizers
        self._position = Position()
        self._progress = ScalarState(initial_knobs(config))
        self._collect_seconds = 0.0
        self._advantages: dict[int, list[float]] = {}
        """Of the latest update's responses, under its batch's `draw`."""
        self._end = final_state(config, len(setup.train))
        self.total_steps = self._end.max_steps

    def collect(self) -> Batch:
        started = time.perf_counter()
        for optimizer in self._optimizers.values():
            optimizer.ahead = False  # An undone step is not tried again after all.
        groups = self._roll_out()
        # The signals describe an unfiltered batch: filtering would pull the reward towards 0.5.
        signals = self._text_signals(groups, reward_signals(groups))
        if self._config.advantage.filter_groups:
            groups = refilled(groups, self._roll_out, self._config)
        batch = self._with_logprobs(groups, signals)
        self._collect_seconds = time.perf_counter() - started
        return batch

    def inspect(self, batch: Batch) -> Signals:
        return self._report(batch.signals, self._settings())

    def update(
        self, batch: Batch, *, measure_kl: bool = False, stop_kl: float | None = None
    ) -> Signals:
        started, settings = time.perf_counter(), self._settings()
        valid, signals = batch.scored(), batch.signals
        if len(valid.sequences):
            targets = self._estimate_advantages(valid, settings)
            signals = self._updater.update(valid, targets, settings, stop_kl)
            if settings.algorithm.needs_critic:
                mask_BT = valid.sequences.mask_BT
                fit = explained_variance(targets.values_BT[mask_BT], targets.returns_BT[mask_BT])
                signals = replace(signals, explained_variance=fit)
            if settings.train_policy and (measure_kl or stop_kl is not None):
                signals = self._updater.measure_kl(valid, targets, signals)
            if settings.knobs.kl_controller == "hold":
                self._progress = held(self._progress, valid, targets, settings, self._config)
        progress = adapted(self._progress, batch.select(batch.counted), settings, self._config)
        self._progress = replace(progress, policy_step=progress.policy_step + 1)
        failures = sum(self._layout.group.gather([self._retrier.take_failures()]))
        seconds, self._collect_seconds = self._collect_seconds + time.perf_counter() - started, 0.0
        signals = replace(signals, allocation_failures=failures, step_seconds=seconds)
        return self._report(signals, settings)

    def responses(self, batch: Batch) -> tuple[TrainingResponse, ...]:
        return tuple(batch.responses(self._advantages.get(batch.draw, ())))

    def _roll_out(self) -> list[Attempts]:
        config, train, n = self._config, self._setup.train, self._config.rollout.n
        size = config.data.batch_size
        numbers, self._position = next_batch(self._position, len(train), size, config.order_seed)
        now = replace(self._end, global_step=self.policy_step)
        prompts = [replace(train[number], asked_at=now) for number in numbers]
        if config.rollout.engine == "replay":
            groups = [replay(prompt, self._setup) for prompt in prompts]
            self.rollouts.score([one for own in groups for one in own if math.isnan(one.reward)])
        else:
            shape = size * n, config.rollout.max_response_tokens
            uniforms_BT = uniforms(*shape, Stream.SAMPLING, config.seed, self._position.draws)
            episodes = self.rollouts.sample([p for p in prompts for _ in range(n)], uniforms_BT)
            groups = [episodes[start : start + n] for start in range(0, size * n, n)]
        self.rollouts.note_unscored([one for own in groups for one in own])
        column = config.data.demonstration_column
        shown = self.rollouts.demonstrate(prompts, column) if column else {}
        return [Attempts(own, shown.get(number)) for number, own in enumerate(groups)]

    def _text_signals(self, groups: Sequence[Attempts], signals: Signals) -> Signals:
        if self._config.data.demonstration_column:
            signals = replace(signals, taught=fmean(bool(group.lesson) for group in groups))
        if self._config.rollout.engine == "replay":  # Stored text says nothing about the policy.
            return signals
        firsts = [group.episodes[0] for group in groups]
        return replace(signals, repetition=repetition(firsts), diversity=diversity(firsts))

    def _with_logprobs(self, groups: Sequence[Attempts], signals: Signals) -> Batch:
        """Tokens that another engine wrote are weighted by how likely the policy finds them."""
        episodes = [one for group in groups for one in group.episodes]
        sampled = self.models.sampled(episodes)
        batch = self._thinned(
            Batch(
                sampled.sequences,
                torch.tensor([at for at, group in enumerate(groups) for _ in group.episodes]),
                torch.tensor([one.reward for one in episodes]),
                sampled.ended_B,
                sampled.logprobs_BT,
                torch.zeros_like(sampled.logprobs_BT),
                sampled.sequences.mask_BT.float(),
                torch.ones(len(episodes), dtype=torch.long),
                self._position.draws,
                signals,
                episodes,
                {at: lesson for at, group in enumerate(groups) if (lesson := group.lesson)},
            )
        )
        engine, rows = self.models.engine.name, batch.counted
        read = batch.sequences.select(rows)
        batch.reference_logprobs_BT[rows] = self.models.logprobs(read, reference=True)
        old_BT = sampled.logprobs_BT.clone()
        # The sampler rounds in favour of the tokens that it drew, by more than GSPO's range.
        rounded = not self.models.policy.backbone.placement.exact
        if engine != "native" or (rounded and self._updates_again(len(groups))):
            old_BT[rows] = self.models.logprobs(read)
        if engine != "native":
            drawn_BT, cap = sampled.logprobs_BT, self._config.rollout.importance_cap
            behaviour_BT = torch.where(drawn_BT.isnan(), batch.reference_logprobs_BT, drawn_BT)
            batch.importance_BT[rows] *= truncated_weights(old_BT, behaviour_BT, cap)[rows]
        batch = replace(batch, old_logprobs_BT=old_BT)
        kl = None if engine == "replay" else self._reference_kl(batch.select(rows))
        return replace(batch, signals=policy_signals(batch, sampled, engine, kl))

    def _thinned(self, batch: Batch) -> Batch:
        """Wherever equal rewards mean no advantage. A user's own code may see more in them."""
        config, settings = self._config, self._settings()
        own_code = in_file(settings.knobs.algorithm) or in_file(config.actor.loss)
        plain = settings.algorithm.needs_groups and not (settings.kl_in_reward or own_code)
        if not (plain and config.advantage.skip_equal_groups):
            return batch
        returns_B = penalized(batch, config, settings)
        return replace(batch, counts_B=thinned(returns_B, batch.groups_B, batch.draw))

    def _reference_kl(self, batch: Batch) -> float:
        if self._config.rollout.truncates:
            return self.models.exact_kl(batch.sequences)
        mask_BT = batch.sequences.mask_BT
        return steadiest_kl(batch.old_logprobs_BT[mask_BT], batch.reference_logprobs_BT[mask_BT])

    def _updates_again(self, groups: int) -> bool:
        """The first update has no need of old log-probabilities: its own pass gives them."""
        return self.knobs.epochs > 1 or groups > (self._config.actor.mini_batch_size or groups)

    def _estimate_advantages(self, batch: Batch, settings: StepSettings) -> Targets:
        config, algorithm, sequences = self._config, settings.algorithm, batch.sequences
        rewards_BT, moments = shaped_rewards(batch, config, settings, self._progress.reward_moments)
        self._progress = replace(self._progress, reward_moments=moments)
        zeros_BT = torch.zeros_like(rewards_BT)
        values_BT = self.models.values(sequences) if algorithm.needs_critic else zeros_BT
        inputs = AdvantageInputs(
            rewards_BT, sequences.mask_BT, batch.groups_B, values_BT, config.advantage
        )
        estimated = self._estimators[settings.knobs.algorithm](inputs)
        if in_file(settings.knobs.algorithm):  # It may draw random numbers, and workers must agree.
            estimated = self._layout.group.gather([estimated])[0]
        advantages_BT, returns_BT = estimated
        means_B = advantages_BT.where(sequences.mask_BT, 0).sum(1) / sequences.mask_BT.sum(1)
        self._advantages = {batch.draw: means_B.tolist()}
        return Targets(advantages_BT, values_BT, zeros_BT if returns_BT is None else returns_BT)

    def _report(self, signals: Signals, settings: StepSettings) -> Signals:
        return replace(
            signals,
            step=self.policy_step,
            policy_step=self.policy_step,
            lr=settings.lr,
            kl_coef=settings.kl_coef,
            kl_target=settings.kl_target,
        )

    def _settings(self) -> StepSettings:
        step, hold = self.policy_step, self._progress.hold
        return step_settings(self._config, self.knobs, step, self.total_steps, hold)

    @property
    def policy_step(self) -> int:
        return self._progress.policy_step

    @property
    def knobs(self) -> Knobs:
        return self._progress.knobs
