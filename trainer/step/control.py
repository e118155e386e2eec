"""What the KL controller makes of a step."""

import math
from dataclasses import replace

from trainer.algorithms.controllers import control
from trainer.algorithms.kl import steadiest_kl
from trainer.config import TrainerConfig
from trainer.signals import Signals
from trainer.state.snapshots import ScalarState
from trainer.step.batch import Batch, Targets
from trainer.step.score import reference_kl, shaped_rewards
from trainer.step.settings import StepSettings


def adapted(
    state: ScalarState, batch: Batch, settings: StepSettings, config: TrainerConfig
) -> ScalarState:
    """The state with the coefficient that the `adaptive` and `moving_average` controllers set."""
    knobs = settings.knobs
    kl_B = reference_kl(batch, settings).sum(1) / batch.sequences.mask_BT.sum(1)
    replayed = _replayed_kl(batch, config)
    coef, average = control(
        knobs.kl_controller,
        knobs.kl_coef,
        state.kl_average,
        kl=float(kl_B.mean()) if replayed is None else replayed,
        target=settings.kl_target,
        responses=len(kl_B),
        config=config.kl,
    )
    return replace(state, knobs=replace(knobs, kl_coef=coef), kl_average=average)


def held(
    state: ScalarState,
    batch: Batch,
    targets: Targets,
    signals: Signals,
    settings: StepSettings,
    config: TrainerConfig,
) -> ScalarState:
    """The state with what the `hold` controller has seen of this update."""
    mask_BT = batch.sequences.mask_BT
    if (kl := _replayed_kl(batch, config)) is None:
        kl = steadiest_kl(batch.old_logprobs_BT[mask_BT], batch.reference_logprobs_BT[mask_BT])
    rivals = targets.advantages_BT[mask_BT]
    if settings.kl_in_reward:
        # With the penalty's own noise in it, the spread would feed the coefficient without end.
        unpenalised = replace(settings, reward_kl_coef=0.0)
        rivals = shaped_rewards(batch, config, unpenalised, state.reward_moments)[0].sum(1)
    spread = float(rivals.std(correction=0)) / math.sqrt(int(mask_BT.sum()) / len(mask_BT))
    hold = state.hold.after(kl=kl, spread=spread, update_kl=signals.update_kl, lr=settings.lr)
    return replace(state, hold=hold)


def _replayed_kl(batch: Batch, config: TrainerConfig) -> float | None:
    """Stored responses are not the policy's: for them, only the weighted estimate means much."""
    return batch.signals.kl if config.rollout.engine == "replay" else None
