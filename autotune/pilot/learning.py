"""Whether a run learned anything, which is another question than whether it is healthy."""

import math
from collections.abc import Sequence
from statistics import fmean, median, pstdev
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.pilot import drift, gate, rightness
from autotune.pilot.scores import mean_gap
from autotune.store.run_records import Incident, RunResult, WhyNotLearned
from autotune.watchdog.config import pace_key
from autotune.watchdog.noise import noise
from trainer.interface import Evaluation
from trainer.signals import Signals

RESCORED = (
    "The reward changed during the run. The starting model's validation responses were scored "
    "again, so `initial_score` is by the reward as it is now."
)
_SIGMAS = 2.0
_LEAST_GAIN, _WORTHWHILE_GAIN = 0.05, 0.25
"""In standard deviations of one response's reward."""
_TINY_STEP, _TINY_KL = 0.02, 1e-3
"""A share of the guard's target; and where steps were not measured, the whole run's KL."""
_FAR_OVER = 2.0
_NO_SIGNAL = 0.95
_WINDOW = 16


def held_out_gain(pairs: Sequence[tuple[Evaluation, Evaluation]]) -> dict[str, Any]:
    """The result's `gain`, `gain_error` and `learned`, from evaluations before and after."""
    scored = [pair for pair in pairs if all(math.isfinite(one.score) for one in pair)]
    before = [value for start, _ in scored for value in start.prompt_scores]
    after = [value for _, end in scored for value in end.prompt_scores]
    if len(after) < 2:
        return {}
    (gain, error), spread = mean_gap(after, before), pstdev(before + after)
    # A few prompts may all agree by chance, so their error is never taken for nothing.
    error = max(error, 2 * spread / len(after))
    learned: bool | None = gain > max(_SIGMAS * error, _LEAST_GAIN * spread)
    if not learned and gain + _SIGMAS * error > _WORTHWHILE_GAIN * spread:
        learned = None
    return {"gain": gain, "gain_error": error, "learned": learned}


def guessing_advice(policy: Evaluation) -> list[str]:
    if not rightness.has_few_labels(policy) or rightness.answers_its_prompts(policy):
        return []
    return [
        "The responses score no better on their own prompts than on other prompts, so the model "
        "knows at most the form of an answer and which answers are common."
    ]


def explained(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals], incidents: Sequence[Incident]
) -> RunResult:
    """With the likely cause if it learned nothing, and the caveats."""
    result = _with_test_evidence(result, config)
    learned = result.learned
    if result.gain is None:
        learned = _training_rose(metrics) and not _validation_did_not_rise(result)
    why, advice = None, _caveats(result, config, incidents) + result.advice
    if not learned or result.returned_step == 0:
        why, cause = _cause(result, config, metrics)
        learned = None if why == "too_few_prompts" else False
        advice = list(dict.fromkeys([cause, *advice]))
    elif result.kl is not None and result.kl < 10 * _TINY_KL and not _was_capped(config, metrics):
        advice += filter(None, [_small_steps(result, config, metrics)])
    return result.model_copy(update={"learned": learned, "why_not_learned": why, "advice": advice})


def _with_test_evidence(result: RunResult, config: RunConfig) -> RunResult:
    """A validation set can be too small to show a loss that all the held-out prompts do."""
    gain, error = result.gain or 0.0, result.gain_error or 0.0
    fell = gain < -config.watchdog.health.sigmas * error
    if not (fell and result.healthy and result.returned_step):
        return result
    seen = f"on all held-out prompts together, the score fell by {-gain:.3g}"
    found = {"healthy": False, "problems": [seen], "problem_rules": ["score_falling"]}
    return result.model_copy(update=found)


def _cause(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals]
) -> tuple[WhyNotLearned, str]:
    """The surest explanation first."""
    failed = max(_mean(metrics, "invalid_rewards") or 0, result.unscored or 0)
    if failed > config.watchdog.gate.max_invalid or "invalid_reward" in result.problem_rules:
        return "unscored", _unscored(failed, config)
    if result.returned_step == 0:
        return "starting_model", (
            "Nothing was learned: only the starting model is returned, since no later one was "
            "sound and as good. The incidents say why. The usual cause is that "
            f"{_pace(config)} is too high."
        )
    if result.problems:
        return "damaged", f"Training damaged the model: {result.problems[0]}."
    alike = _mean(metrics, "no_signal_groups")
    if (alike or 0) > _NO_SIGNAL or _mean(metrics, "reward_variance") == 0:
        return "no_signal", (
            f"Nothing was learned: for {alike or 1:.0%} of the prompts {_reward_name(config)} gave "
            f"every response the same reward, {_mean(metrics, 'reward') or 0:.3g} on average. Use "
            "harder prompts if that is full marks; if not, easier ones, or give partial credit."
        )
    if result.learned is False and _was_capped(config, metrics):
        return "no_gain", (
            f"Nothing was learned: the steps were kept small, to hold KL at {config.kl.target:g}. "
            "Raise kl.target."
        )
    if not _was_capped(config, metrics) and (slow := _small_steps(result, config, metrics)):
        return "rate_too_low", f"Nothing was learned. {slow}"
    if result.gain is None and _validation_did_not_rise(result):
        return "too_few_prompts", (
            f"The trainer's validation score went from {result.initial_score:.3g} to "
            f"{result.score:.3g}, so nothing shows that the model has become better."
        )
    if result.gain is None or result.gain_error is None:
        return "too_few_prompts", (
            "The training reward did not rise beyond its noise, and there are no held-out rewards "
            "by which to tell whether anything was learned."
        )
    gain = f"{result.gain:+.3g} ± {_SIGMAS * result.gain_error:.2g}"
    if result.learned is None:
        return "too_few_prompts", (
            f"There are too few held-out prompts to tell whether anything was learned: the score "
            f"changed by {gain}. Raise eval.prompts or eval.n, or hold out more data."
        )
    return "no_gain", f"The model changed, but learned nothing: its score changed by {gain}. " + (
        "The training reward rose, so check that the held-out prompts are of the same kind."
        if _training_rose(metrics)
        else f"Check that {_reward_name(config)} ranks better responses higher, or train longer."
    )


def _pace(config: RunConfig) -> str:
    return pace_key(config.actor.lr == "auto")


def _was_capped(config: RunConfig, metrics: Sequence[Signals]) -> bool:
    """Whether the `hold` controller kept the learning rate well under the configured one."""
    used, most = _values(metrics, "lr"), config.actor.lr
    if config.kl.controller != "hold" or not used:
        return False
    if most == "auto":
        return max(_values(metrics, "kl"), default=0) > config.kl.target / 2
    return median(used) < most / 2


def _small_steps(result: RunResult, config: RunConfig, metrics: Sequence[Signals]) -> str | None:
    target = config.watchdog.guard.target_kl
    # A step of exactly zero was paused, or had nothing to learn from.
    sizes = [s.update_kl for s in metrics if s.update_kl and math.isfinite(s.update_kl)]
    # Another trainer with no reference model logs a KL of exactly 0.
    measured = result.kl is not None and (result.kl != 0 or result.gain is not None)
    moved_little = measured and abs(result.kl or 0) < _TINY_KL
    if config.actor.lr == "auto":
        return None
    if sizes and (size := median(map(abs, sizes))) < _TINY_STEP * target:
        # KL grows as the square of a small step.
        factor = float(f"{math.sqrt(target / size):.1g}")
        return (
            f"The learning rate is probably far too low: a step moved the model by {size:.1g} "
            f"nats a token, where {target:g} is safe. Try up to {factor:,.0f} times actor.lr, "
            "or actor.lr=auto."
        )
    if not sizes and moved_little:
        return (
            f"The learning rate is probably far too low: the whole run moved the model by less "
            f"than {_TINY_KL:g} nats a token. Try 10 times actor.lr."
        )
    return None


def _caveats(result: RunResult, config: RunConfig, incidents: Sequence[Incident]) -> list[str]:
    found = [_unscored(result.unscored, config)] if result.unscored else []
    acted = [one for one in incidents if one.rule == drift.RULE and one.action != "note"]
    if drift.RULE in result.problem_rules:
        found.append(
            "A learned reward goes on rising while the text gets worse, so this score overstates "
            f"the model. Lower {_pace(config)} or kl.target, or take fewer steps."
        )
    elif acted:
        found.append(
            f"The run was held back from step {acted[0].step}, before it could over-optimise its "
            "learned reward. To allow more drift, raise watchdog.health.max_forgetting and "
            "watchdog.health.far_drift."
        )
    controller, target = config.kl.controller, config.kl.final_target or config.kl.target
    if controller != "fixed" and (result.kl or 0) > _FAR_OVER * target:
        cure = f"`{controller}` moves only the coefficient, and slowly: use kl.controller=hold."
        found.append(
            f"KL is {result.kl:.2g}, far over its target of {target:g}. "
            + (f"Lower {_pace(config)}." if controller == "hold" else cure)
        )
    if changes := [one.step for one in incidents if gate.ACCEPTED in one.evidence]:
        found.append(
            f"The reward changed during the run, last at step {changes[-1]}. The starting model "
            "was scored again, so every figure here is by the reward as it is now."
        )
    return found


def _unscored(share: float, config: RunConfig) -> str:
    name = _reward_name(config)
    return (
        f"{name[0].upper()}{name[1:]} could not score {share:.0%} of the responses. Scores count "
        "them as the lowest reward, and training leaves them out, so nothing steers the model "
        "away from them. Have it give a number, such as 0, for a bad response. The incidents "
        "show why it fails."
    )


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
    rewards = _values(metrics, "reward")
    if (size := min(_WINDOW, len(rewards) // 3)) < 2:
        return False
    rise = fmean(rewards[-size:]) - fmean(rewards[:size])
    return rise > _SIGMAS * noise(rewards) * math.sqrt(2 / size)


def _mean(metrics: Sequence[Signals], name: str) -> float | None:
    values = _values(metrics, name)
    return fmean(values) if values else None


def _values(metrics: Sequence[Signals], name: str) -> list[float]:
    values = (getattr(signals, name) for signals in metrics)
    return [value for value in values if value is not None and math.isfinite(value)]
