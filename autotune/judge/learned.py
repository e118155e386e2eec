"""Whether a run learned anything, which is another question than whether it is healthy."""

import math
from collections.abc import Sequence
from statistics import fmean, median, pstdev
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.judge import drift, health, rightness
from autotune.judge.compare import CLEAR, Comparison, compare
from autotune.store.run_records import Incident, RunResult, WhyNotLearned
from autotune.watchdog.config import smaller_steps
from autotune.watchdog.noise import noise
from trainer.interface import Evaluation, lowest_reward
from trainer.signals import Signals

RESCORED = (
    "The reward changed during the run. The starting model's validation responses were scored "
    "again, so every figure here is by the reward as it is now."
)
_WORTHWHILE_GAIN = 0.25
"""In standard deviations of one response's reward."""
_TINY_STEP = 1e-4
"""An update KL at which a run of ordinary length goes nowhere."""
_NO_SIGNAL = 0.95


def held_out_gain(pairs: Sequence[tuple[Evaluation, Evaluation]]) -> dict[str, Any]:
    """The result's `gain`, `gain_error` and `learned`, from evaluations before and after."""
    pairs = [pair for pair in pairs if all(map(health.is_measured, pair))]
    floor = lowest_reward([value for pair in pairs for one in pair for value in one.all_rewards])
    before = [value for start, _ in pairs for value in start.scores_above(floor)]
    after = [value for _, end in pairs for value in end.scores_above(floor)]
    if len(after) < 2:
        return {}
    found, spread = compare(after, before), pstdev(before + after)
    # A few prompts may all agree by chance, so their error is never taken for nothing.
    error = max(found.error, 2 * spread / len(after))
    learned: bool | None = found.outcome() == "better"
    if not learned and found.gap + CLEAR * error > _WORTHWHILE_GAIN * spread:
        learned = None
    worse = {"why_not_learned": "worse", "learned": False} if found.outcome() == "worse" else {}
    return {"gain": found.gap, "gain_error": error, "learned": learned, **worse}


def equal_length_gain(before: Evaluation, after: Evaluation) -> float | None:
    """The gain in score, less the part that the change in length explains.

    The slope of reward on length is fitted within each policy, so the gain itself is not in it.
    """
    means, covariance, variance = [], 0.0, 0.0
    for policy in (before, after):
        pairs = [p for p in zip(policy.lengths, policy.rewards, strict=True) if math.isfinite(p[1])]
        if not pairs:
            return None
        length, reward = fmean(n for n, _ in pairs), fmean(r for _, r in pairs)
        covariance += sum((n - length) * (r - reward) for n, r in pairs)
        variance += sum((n - length) ** 2 for n, _ in pairs)
        means.append((length, reward))
    longer, gain = (new - old for old, new in zip(*means, strict=True))
    if not variance:
        return None if longer else gain
    return float(gain - covariance / variance * longer)


def guessing_advice(policy: Evaluation) -> list[str]:
    tested = policy.swapped_rewards and rightness.has_few_labels(policy)
    if not tested or rightness.answers_its_prompts(policy):
        return []
    return [
        "The responses score no better on their own prompts than on other prompts, so the model "
        "knows at most the form of an answer and which answers are common."
    ]


def explained(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals], incidents: Sequence[Incident]
) -> RunResult:
    """With the likely cause if it learned nothing, and the caveats."""
    learned, why = result.learned, None
    if result.reward_kind is None:  # Another trainer's log is all that there is.
        learned = _training_rose(metrics) and not _validation_did_not_rise(result)
    advice = _caveats(result, config, incidents) + result.advice
    if not learned or result.returned_step == 0:
        why, cause = _cause(result, config, metrics, incidents)
        learned = None if why in ("too_few_prompts", "unscored") else False
        advice = list(dict.fromkeys([cause, *advice]))
    return result.model_copy(update={"learned": learned, "why_not_learned": why, "advice": advice})


def _cause(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals], incidents: Sequence[Incident]
) -> tuple[WhyNotLearned, str]:
    """The surest explanation first."""
    reward, slower = _reward_name(config), smaller_steps(config.actor.lr == "auto")
    if result.reward_kind and result.gain is None:
        return "unscored", (
            f"The model could not be measured, because {reward} was failing or had changed. Mend "
            "it, and go on from this run with --from."
        )
    if (failed := _mean(metrics, "invalid_rewards") or 0) > 1 / 2:
        return "unscored", _unscored(failed, config)
    alike = _mean(metrics, "no_signal_groups")
    if (alike or 0) > _NO_SIGNAL or _mean(metrics, "reward_variance") == 0:
        return "no_signal", (
            f"Nothing was learned: for {alike or 1:.0%} of the prompts {reward} gave every "
            f"response the same reward, {_mean(metrics, 'reward') or 0:.3g} on average. Use "
            "harder prompts if that is full marks; if not, easier ones, or give partial credit."
        )
    if result.returned_step == 0:
        gamed = any(one.evidence.get("gamed") for one in incidents)
        cure = f"Mend {reward}, which training games." if gamed else f"To keep more, {slower}."
        return "starting_model", f"No trained model was sound and as good as the start. {cure}"
    if result.why_not_learned == "worse":
        return "worse", (
            f"Training made the model worse: its score changed by {_gain(result)}. Keep the "
            f"starting model, or {slower}."
        )
    if result.problems:
        return "damaged", f"Training damaged the model: {result.problems[0]}."
    return _no_gain(result, config, metrics)


def _no_gain(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals]
) -> tuple[WhyNotLearned, str]:
    """Why a sound model shows no gain."""
    if config.kl.controller == "hold" and (result.kl or 0) > config.kl.target / 2:
        if result.learned is False:
            held = f"the steps were kept small, to hold KL at {config.kl.target:g}"
            return "no_gain", f"Nothing was learned: {held}. Raise kl.target."
    elif (size := _step_size(result, metrics)) < _TINY_STEP and config.actor.lr != "auto":
        cure = "actor.lr=auto" if config.can_tune_lr and result.reward_kind else "10 times actor.lr"
        return "rate_too_low", (
            f"Nothing was learned. The learning rate is probably far too low: a step moved the "
            f"model by {size:.1g} nats a token. Try {cure}."
        )
    if result.gain is None and _validation_did_not_rise(result):
        return "too_few_prompts", (
            f"The trainer's validation score went from {result.initial_score:.3g} to "
            f"{result.score:.3g}, so nothing shows that the model has become better."
        )
    if result.gain is None:
        return "too_few_prompts", (
            "The training reward shows no gain beyond its noise, and there are no held-out "
            "rewards by which to tell whether anything was learned."
        )
    if result.learned is None:
        return "too_few_prompts", (
            f"There are too few held-out prompts to tell whether anything was learned: the score "
            f"changed by {_gain(result)}. Raise eval.prompts or eval.n, or hold out more data."
        )
    cure = f"Check that {_reward_name(config)} ranks better responses higher, or train longer."
    if _training_rose(metrics):
        cure = "The training reward rose, so check that the held-out prompts are of the same kind."
    return "no_gain", f"The model learned nothing: its score changed by {_gain(result)}. {cure}"


def _step_size(result: RunResult, metrics: Sequence[Signals]) -> float:
    """The typical update KL; where a trainer measures none, the whole run's KL over its steps."""
    # A step of exactly zero had nothing to learn from, and a KL of zero had no reference model.
    if sizes := list(filter(None, _values(metrics, "update_kl"))):
        return median(sizes)
    return abs(result.kl) / max(result.steps, 1) if result.kl else math.inf


def _caveats(result: RunResult, config: RunConfig, incidents: Sequence[Incident]) -> list[str]:
    found, slower = [], smaller_steps(config.actor.lr == "auto")
    if share := max(result.unscored or 0, result.test_unscored or 0):
        found.append(_unscored(share, config, on_test=share != result.unscored))
    acted = [one for one in incidents if one.rule == drift.RULE and one.action != "note"]
    if drift.RULE in result.problem_rules:
        found.append(
            "A learned reward goes on rising while the text gets worse, so this score overstates "
            f"the model. Take fewer steps, lower kl.target under kl.controller=hold, or {slower}."
        )
    elif acted:
        found.append(
            f"The run was held back from step {acted[0].step}, before it could over-optimise its "
            "learned reward. To allow more drift, raise watchdog.health.max_forgetting and "
            "watchdog.health.far_drift."
        )
    controller, target = config.kl.controller, config.kl.final_target or config.kl.target
    if controller != "fixed" and (result.kl or 0) > 2 * target:
        cure = f"`{controller}` moves only the coefficient, and slowly: use kl.controller=hold."
        found.append(
            f"KL is {result.kl:.2g}, far over its target of {target:g}. "
            + (f"To hold it, {slower}." if controller == "hold" else cure)
        )
    return found


def _unscored(share: float, config: RunConfig, *, on_test: bool = False) -> str:
    name = _reward_name(config)
    return (
        f"{name[0].upper()}{name[1:]} could not score {share:.0%} of the {'test ' * on_test}"
        "responses. A score counts each as a penalty, and training leaves them out, so nothing "
        "steers the model away from them. Have it give a number, such as 0, for a bad response. "
        "The incidents show why it fails."
    )


def _gain(result: RunResult) -> str:
    return f"{result.gain:+.3g} ± {CLEAR * (result.gain_error or 0):.2g} (two standard errors)"


def _reward_name(config: RunConfig) -> str:
    reward = config.reward
    names = {"function": reward.function, "model": reward.model, "judge.url": reward.judge.url}
    keys = [f"reward.{key}" for key, value in names.items() if value]
    return f"the reward ({', '.join(keys)})" if keys else "the reward"


def _validation_did_not_rise(result: RunResult) -> bool:
    """Training reward also rises when prompts are learned by heart, or the reward is hacked."""
    start, end = result.initial_score, result.score
    return result.validated and start is not None and end is not None and end <= start


def _training_rose(metrics: Sequence[Signals]) -> bool:
    """From the first third of the run to the last."""
    rewards = _values(metrics, "reward")
    if (size := len(rewards) // 3) < 2:
        return False
    rise = fmean(rewards[-size:]) - fmean(rewards[:size])
    return Comparison(rise, noise(rewards) * math.sqrt(2 / size)).outcome() == "better"


def _mean(metrics: Sequence[Signals], name: str) -> float | None:
    values = _values(metrics, name)
    return fmean(values) if values else None


def _values(metrics: Sequence[Signals], name: str) -> list[float]:
    values = (getattr(signals, name) for signals in metrics)
    return [value for value in values if value is not None and math.isfinite(value)]
