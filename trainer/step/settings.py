"""The settings of one step: the config, the knobs and the schedules, put together."""

from dataclasses import dataclass

from trainer.algorithms.hold import Hold
from trainer.algorithms.registry import Algorithm, algorithm_named
from trainer.algorithms.schedules import linear, lr_factor
from trainer.config import TrainerConfig
from trainer.knobs import FIRST_TRY_LR, KLEstimator, Knobs


@dataclass(frozen=True, slots=True)
class StepSettings:
    knobs: Knobs
    algorithm: Algorithm
    lr: float
    critic_lr: float
    train_policy: bool
    """False while the critic warms up."""
    kl_coef: float
    kl_target: float
    kl_in_reward: bool
    reward_kl_coef: float
    reward_estimator: KLEstimator
    loss_kl_coef: float
    loss_estimator: KLEstimator


def initial_knobs(config: TrainerConfig) -> Knobs:
    """The KL knobs are those of wherever the penalty acts, so that turning them is never inert."""
    kl = config.kl
    fixed_weight = _fixed_loss_weight(config)
    return Knobs(
        lr=FIRST_TRY_LR if config.actor.lr == "auto" else config.actor.lr,
        kl_coef=kl.coef if fixed_weight is None else fixed_weight,
        kl_target=kl.target,
        kl_controller=kl.controller if fixed_weight is None else "fixed",
        kl_estimator=kl.loss_estimator if kl.placement == "loss" else kl.estimator,
        entropy_coef=config.actor.entropy_coef,
        epochs=config.actor.epochs,
        critic_lr=config.critic.lr if algorithm_named(config.algorithm).needs_critic else None,
        algorithm=config.algorithm,
        reward_clip=config.reward.clip,
    )


def step_settings(
    config: TrainerConfig, knobs: Knobs, step: int, total: int, hold: Hold | None = None
) -> StepSettings:
    kl, algorithm = config.kl, algorithm_named(knobs.algorithm)
    final_coef = kl.final_coef if _fixed_loss_weight(config) is None else None
    coef = linear(knobs.kl_coef, kl.coef, final_coef, step, total)
    target = linear(knobs.kl_target, kl.target, kl.final_target, step, total)
    lr = knobs.lr * lr_factor(config.actor, step, total)
    if hold and knobs.kl_controller == "hold":
        coef = hold.coef(target)
    loss_coef = kl.loss_coef if kl.placement == "both" and kl.loss_coef is not None else coef
    reward_coef = 0.0 if kl.placement == "loss" else coef
    loss_coef = 0.0 if kl.placement == "reward" else loss_coef
    if _fell_back(config, knobs):
        reward_coef, loss_coef = 0.0, max(reward_coef, loss_coef)
    knob_reaches_loss = kl.placement == "loss" or knobs.kl_estimator != kl.estimator
    return StepSettings(
        knobs=knobs,
        algorithm=algorithm,
        lr=lr,
        critic_lr=(knobs.critic_lr or config.critic.lr) * lr_factor(config.critic, step, total),
        train_policy=not algorithm.needs_critic or step >= config.critic.warmup_steps,
        kl_coef=coef,
        kl_target=target,
        kl_in_reward=kl.placement != "loss" and not _fell_back(config, knobs),
        reward_kl_coef=reward_coef,
        reward_estimator=kl.estimator if kl.placement == "loss" else knobs.kl_estimator,
        loss_kl_coef=loss_coef,
        loss_estimator=knobs.kl_estimator if knob_reaches_loss else kl.loss_estimator,
    )


def fallback_keys(config: TrainerConfig, knobs: Knobs) -> dict[str, str | float | None]:
    """What a config needs, besides `algorithm`, to train as a run does that dropped its critic."""
    if not _fell_back(config, knobs):
        return {}
    # Two are the fewest with which a config may ask for groups.
    keys: dict[str, str | float | None] = {"rollout.n": 2} if config.rollout.n == 1 else {}
    if config.kl.placement != "loss":
        settings = step_settings(config, knobs, 0, 1)
        keys |= {"kl.placement": "loss", "kl.loss_estimator": settings.loss_estimator}
        if config.kl.loss_coef is not None:
            keys["kl.loss_coef"] = settings.loss_kl_coef
    return keys


def _fell_back(config: TrainerConfig, knobs: Knobs) -> bool:
    """KL then leaves the reward, where a group of equal scores would scale it to unit size."""
    return knobs.algorithm != config.algorithm


def _fixed_loss_weight(config: TrainerConfig) -> float | None:
    """`kl.loss_coef`, where it is the only penalty there is."""
    return config.kl.loss_coef if config.kl.placement == "loss" else None
