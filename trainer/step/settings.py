"""The settings of one step: the config, the knobs and the schedules, put together."""

from dataclasses import dataclass

from trainer.algorithms.config import KLEstimator
from trainer.algorithms.schedules import linear, lr_factor
from trainer.config import TrainerConfig
from trainer.interface import Knobs


@dataclass(frozen=True, slots=True)
class StepSettings:
    knobs: Knobs
    lr: float
    critic_lr: float
    train_policy: bool
    """False while the critic warms up."""
    kl_coef: float
    kl_target: float
    reward_kl_coef: float
    reward_estimator: KLEstimator
    loss_kl_coef: float
    loss_estimator: KLEstimator


def initial_knobs(config: TrainerConfig) -> Knobs:
    """The KL knobs are those of wherever the penalty acts, so that turning them is never inert."""
    kl = config.kl
    fixed_weight = _fixed_loss_weight(config)
    return Knobs(
        lr=config.actor.lr,
        kl_coef=kl.coef if fixed_weight is None else fixed_weight,
        kl_target=kl.target,
        kl_controller=kl.controller if fixed_weight is None else "fixed",
        kl_estimator=kl.loss_estimator if kl.placement == "loss" else kl.estimator,
        entropy_coef=config.actor.entropy_coef,
        epochs=config.actor.epochs,
        critic_lr=config.critic.lr if config.algorithm == "ppo" else None,
        algorithm=config.algorithm,
        reward_clip=config.reward.clip,
    )


def step_settings(config: TrainerConfig, knobs: Knobs, step: int, total: int) -> StepSettings:
    kl = config.kl
    final_coef = kl.final_coef if _fixed_loss_weight(config) is None else None
    coef = linear(knobs.kl_coef, kl.coef, final_coef, step, total)
    loss_coef = kl.loss_coef if kl.placement == "both" and kl.loss_coef is not None else coef
    knob_reaches_loss = kl.placement == "loss" or knobs.kl_estimator != kl.estimator
    return StepSettings(
        knobs=knobs,
        lr=knobs.lr * lr_factor(config.actor, step, total),
        critic_lr=(knobs.critic_lr or config.critic.lr) * lr_factor(config.critic, step, total),
        train_policy=knobs.algorithm == "grpo" or step >= config.critic.warmup_steps,
        kl_coef=coef,
        kl_target=linear(knobs.kl_target, kl.target, kl.final_target, step, total),
        reward_kl_coef=0.0 if kl.placement == "loss" else coef,
        reward_estimator=kl.estimator if kl.placement == "loss" else knobs.kl_estimator,
        loss_kl_coef=0.0 if kl.placement == "reward" else loss_coef,
        loss_estimator=knobs.kl_estimator if knob_reaches_loss else kl.loss_estimator,
    )


def _fixed_loss_weight(config: TrainerConfig) -> float | None:
    """`kl.loss_coef`, where it is the only penalty there is."""
    return config.kl.loss_coef if config.kl.placement == "loss" else None
