"""What the KL controller makes of a step."""

import math
from dataclasses import replace

from trainer.algorithms.controllers import control
from trainer.config import TrainerConfig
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
    # Stored or truncated responses are not the policy's own, so their plain estimate is biased.
    biased = config.rollout.engine == "replay" or config.rollout.truncates
    coef, average = control(
        knobs.kl_controller,
        knobs.kl_coef,
        state.kl_average,
        kl=batch.signals.kl or 0.0 if biased else float(kl_B.mean()),
        target=settings.kl_target,
        responses=len(kl_B),
        config=config.kl,
    )
    return replace(state, knobs=replace(knobs, kl_coef=coef), kl_average=average)


def held(
    state: ScalarState,
    batch: Batch,
    targets: Targets,
    settings: StepSettings,
    config: TrainerConfig,
) -> ScalarState:
    """The state with what the `hold` controller has seen of this update."""
    mask_BT = batch.sequences.mask_BT
    rivals = targets.advantages_BT[mask_BT]
    if settings.kl_in_reward:
        # With the penalty's own noise in it, the spread would feed the coefficient without end.
        unpenalised = replace(settings, reward_kl_coef=0.0)
        rivals = shaped_rewards(batch, config, unpenalised, state.reward_moments)[0].sum(1)
    spread = float(rivals.std(correction=0)) / math.sqrt(int(mask_BT.sum()) / len(mask_BT))
    hold = state.hold.after(kl=batch.signals.kl or 0.0, spread=spread)
    return replace(state, hold=hold)
