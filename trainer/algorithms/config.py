"""Settings under `actor`, `critic`, `kl` and `advantage`."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainer.algorithms.registry import ALGORITHMS, LOSSES, algorithm_named, in_file, known_name
from trainer.knobs import KLController, KLEstimator
from trainer.section import Inert, Is, Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
LossAggregation = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]
AlgorithmName = Annotated[
    str, AfterValidator(lambda name: known_name(name, ALGORITHMS)), Field(examples=[*ALGORITHMS])
]
LossName = Annotated[
    str, AfterValidator(lambda name: known_name(name, LOSSES)), Field(examples=[*LOSSES])
]


def _unread(key: str) -> Inert:
    return Inert(
        lambda run: key not in algorithm_named(run.algorithm).reads, "the algorithm does not use it"
    )


NO_CRITIC = Inert(
    lambda run: not algorithm_named(run.algorithm).needs_critic, "the algorithm has no critic"
)
_ONE_UPDATE = Inert(
    lambda run: (
        run.actor.mini_batch_size in (None, run.data.batch_size)
        and run.actor.epochs == 1
        and run.rollout.engine != "replay"
        and not in_file(run.actor.loss)
    ),
    "with one update a step, the probability ratio is always 1",
    only_here=True,
)
_NO_DUAL_CLIP = Inert(
    lambda run: run.actor.loss != "clip" and not in_file(run.actor.loss),
    "only the `clip` loss uses it",
)
_FIXED = Inert(
    lambda run: run.kl.controller == "fixed",
    "the KL controller is fixed; set kl.controller to hold or adaptive",
)
_HELD = Inert(
    lambda run: run.kl.controller == "hold", "the `hold` controller sets the coefficient itself"
)
_LOSS_COEF_ALONE = Inert(
    lambda run: run.kl.placement == "loss" and run.kl.loss_coef is not None,
    "kl.loss_coef is set, and the penalty is in the loss alone",
)
_NOT_IN_LOSS = Inert(
    lambda run: run.kl.placement == "reward", "the KL penalty is not in the loss; set kl.placement"
)
_NOT_IN_REWARD = Inert(lambda run: run.kl.placement == "loss", "the KL penalty is in the loss")
_NO_AVERAGE = Inert(lambda run: run.kl.controller != "moving_average", "no average is kept")
_NOT_SHARED = Inert(lambda run: not run.critic.shared, "the critic is not shared")
_NO_FILTER = Inert(lambda run: not run.advantage.filter_groups, "no group is filtered")


class OptimizerConfig(Section):
    lr: PositiveFloat | Literal["auto"]
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are scaled down to this norm."""
    lr_schedule: Literal["constant", "cosine"] = "constant"
    """The rate after warm-up."""
    lr_warmup_ratio: Fraction = 0.0
    """Share of the run over which the rate rises from zero."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from zero, in place of `lr_warmup_ratio`."""
    min_lr_ratio: Fraction = 0.0
    """Share of the rate that is left at the end of the cosine."""


class ActorConfig(OptimizerConfig):
    lr: Annotated[PositiveFloat | Literal["auto"], Is.BASIC] = "auto"
    """With `auto` the run finds AdamW's learning rate, and a number is a ceiling. Where `auto`
    cannot work, as with the watchdog off or a `command`, an unset rate is 1e-6."""
    mini_batch_size: Annotated[PositiveInt | None, Is.BASIC] = None
    """Prompts in one optimizer update; the whole batch if unset."""
    epochs: Annotated[PositiveInt, Is.BASIC] = 1
    """Passes over each step's responses. If unset: 2 where they are compared in groups, `lr` is
    `auto` and `mini_batch_size` is unset, else 1."""
    loss: Annotated[LossName, Is.BASIC, Is.CODE, _ONE_UPDATE] = "clip"
    """The policy loss: PPO's `clip`, `gspo`, `cispo`, or your own `file.py:name`."""
    clip_low: Annotated[PositiveFloat, Is.BASIC, _ONE_UPDATE] = 0.2
    """The probability ratio is clipped below 1 minus this."""
    clip_high: Annotated[PositiveFloat, Is.BASIC, _ONE_UPDATE] = 0.2
    """The probability ratio is clipped above 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1), _ONE_UPDATE, _NO_DUAL_CLIP] = 3.0
    """Bound on the ratio where the advantage is negative."""
    entropy_coef: Annotated[NonNegativeFloat, Is.BASIC] = 0.0
    """Weight of the entropy bonus."""
    loss_aggregation: LossAggregation = "token-mean"
    """How token losses become one number."""


class CriticConfig(OptimizerConfig):
    lr: Annotated[PositiveFloat, Is.BASIC] = 1e-5
    """AdamW's learning rate."""
    shared: bool = False
    """Put a value head on the policy instead of training a second model."""
    path: Annotated[str | None, Is.PATH] = None
    """The model that a separate critic starts from, such as a reward model; else the policy."""
    clip: PositiveFloat = 0.5
    """Values are clipped to this distance from their old ones."""
    loss_weight: Annotated[PositiveFloat, _NOT_SHARED] = 0.5
    """With `shared`, the weight of the value loss beside the policy loss."""
    warmup_steps: NonNegativeInt = 0
    """Steps in which only the critic learns."""


class KLConfig(Section):
    coef: Annotated[NonNegativeFloat, Is.BASIC, _HELD, _LOSS_COEF_ALONE] = 0.001
    """Weight of the penalty on reference KL, wherever it is placed."""
    loss_coef: Annotated[NonNegativeFloat | None, _NOT_IN_LOSS] = None
    """A fixed weight for the loss alone, in place of `coef`."""
    placement: Annotated[Literal["reward", "loss", "both"], Is.BASIC] = "reward"
    """Where the penalty acts. If unset: `loss` where responses are compared in groups, else
    `reward`."""
    estimator: Annotated[KLEstimator, _NOT_IN_REWARD] = "k1"
    """Estimator for the penalty in the reward."""
    loss_estimator: Annotated[KLEstimator, _NOT_IN_LOSS] = "k3"
    """Estimator for the penalty in the loss."""
    controller: Annotated[KLController, Is.BASIC, _LOSS_COEF_ALONE] = "fixed"
    """How KL follows the target. `hold` keeps it there, by the penalty and the size of the steps;
    `adaptive` is verl's formula, which moves the coefficient alone, and slowly."""
    target: Annotated[PositiveFloat, Is.BASIC, _FIXED, _LOSS_COEF_ALONE] = 0.1
    """Reference KL that the controller aims for, in nats per token."""
    horizon: Annotated[PositiveFloat, _FIXED, _HELD, _LOSS_COEF_ALONE] = 10000
    """Responses over which the controller moves the coefficient by about a fifth."""
    smoothing: Annotated[Decay, _NO_AVERAGE] = 0.9
    """Weight of the past in the KL that the `moving_average` controller follows."""
    final_coef: Annotated[NonNegativeFloat | None, _HELD, _LOSS_COEF_ALONE] = None
    """If set, the coefficient moves linearly to this by the last step."""
    final_target: Annotated[PositiveFloat | None, _FIXED] = None
    """If set, the target moves linearly to this by the last step."""

    @property
    def coef_in_loss(self) -> float:
        """The weight of the penalty, should it be placed in the loss."""
        return self.coef if self.loss_coef is None else self.loss_coef


class AdvantageConfig(Section):
    gamma: Annotated[Fraction, _unread("gamma")] = 1.0
    """The discount of GAE and of REINFORCE++."""
    lam: Annotated[Fraction, _unread("lam")] = 1.0
    """GAE's trade between bias and variance."""
    divide_by_std: Annotated[bool, _unread("divide_by_std")] = True
    """GRPO divides by the spread of each group."""
    skip_equal_groups: bool = True
    """Of groups whose rewards are all equal, compute one in eight, at eight times the weight."""
    filter_groups: bool = False
    """Drop groups whose rewards are all equal, and sample others (DAPO)."""
    max_refills: Annotated[PositiveInt, _NO_FILTER] = 4
    """Most extra batches that one step samples to replace dropped groups."""
