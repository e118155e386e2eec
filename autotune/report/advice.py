"""What to change: after a run, and after a study that has no winner."""

from collections.abc import Iterator, Sequence

from autotune.config.run_config import RunConfig
from autotune.judge import curve, drift, learned, ranking
from autotune.report import text
from autotune.store.ranges import is_number
from autotune.store.run_records import Incident, RunResult
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Manifest, TrialRecord
from trainer.errors import InputError
from trainer.signals import Signals


def advice_for(
    result: RunResult, config: RunConfig, metrics: Sequence[Signals], incidents: Sequence[Incident]
) -> list[str]:
    """The result's `advice`: the likely cause of what went wrong, and then any caveats."""
    slower = _smaller_steps(config.actor.lr, learned.step_size(result, metrics))
    if any(one.evidence.get("gamed") for one in incidents):
        cure = f"Training games {_reward_name(config)}, so mend it, or {slower}."
    elif config.watchdog.mode in ("off", "observe"):
        cure = f"Set watchdog.mode=auto, which undoes harmful steps, or {slower}."
    else:
        cure = f"Next time, {slower}, or raise kl.coef."
    cause = _cause(result, config, metrics)
    if drift.RULE in result.problem_rules:
        cure = (
            "A learned reward goes on rising while the text gets worse, so this score overstates "
            f"the model. Take fewer steps, lower kl.target under kl.controller=hold, or {slower}."
        )
    harmed = result.problems or result.why_not_learned in ("starting_model", "worse")
    # A reward that fails is no fault of the steps.
    cures = [cure] if harmed and result.why_not_learned != "unscored" else []
    caveats = [*_caveats(result, config, incidents, slower), _cut_off(config, metrics)]
    return list(dict.fromkeys(filter(None, [cause, *cures, *caveats])))


def _cause(result: RunResult, config: RunConfig, metrics: Sequence[Signals]) -> str | None:
    reward, why = _reward_name(config), result.why_not_learned
    if why == "unscored" and result.reward_kind and result.gain is None:
        return f"Mend {reward}, which was failing or had changed. Then go on with --from."
    if why == "unscored":
        return _unscored(learned.average(metrics, "invalid_rewards"), config)
    if why == "no_signal":
        return (
            f"For {learned.average(metrics, 'no_signal_groups') or 1:.0%} of the prompts, {reward} "
            f"gave every response the same number, {learned.average(metrics, 'reward'):.3g} on "
            "average. Use harder prompts if that is full marks; if not, easier ones, or give "
            "partial credit."
        )
    if why == "starting_model":
        return "No trained model was both healthy and as good as the starting one."
    if why == "worse":
        return f"{_gain(result)} Keep the starting model."
    if why == "rate_too_low":
        cure = "actor.lr=auto" if config.can_tune_lr and result.reward_kind else "10 times actor.lr"
        return (
            "The learning rate is probably far too low: a step moved the model by only "
            f"{text.setting(learned.step_size(result, metrics))} nats a token. Try {cure}."
        )
    return _no_gain(result, config, metrics) if why in ("too_few_prompts", "no_gain") else None


def _no_gain(result: RunResult, config: RunConfig, metrics: Sequence[Signals]) -> str:
    if result.gain is None:
        first, last = map(curve.mean, curve.ends(metrics, validated=False))
        seen = f"The training reward ended at {text.change(first, last)}"
        if result.validated:
            seen += f", and validation at {text.change(result.initial_score, result.score)}"
        return f"{seen}. That shows no gain beyond noise."
    if result.learned is None:
        cure = "It takes more prompts to tell that from noise: raise eval.prompts or eval.n."
    elif learned.was_held(result, config):
        cure = f"The steps were kept small, to hold KL at {config.kl.target:g}. Raise kl.target."
    elif curve.training_rose(metrics):
        cure = "The training reward rose, so check that its prompts are of the same kind."
    else:
        cure = f"Check that {_reward_name(config)} ranks better responses higher, or train longer."
    return f"{_gain(result)} {cure}"


def _gain(result: RunResult) -> str:
    gain, error = text.gain(result.gain), text.figure(result.gain_error)
    return f"Over all held-out prompts, the score changed by {gain} (standard error {error})."


def _caveats(
    result: RunResult, config: RunConfig, incidents: Sequence[Incident], slower: str
) -> Iterator[str]:
    if share := max(result.unscored or 0, result.test_unscored or 0):
        yield _unscored(share, config, on_test=share != result.unscored)
    held = [one.step for one in incidents if one.rule == drift.RULE and one.action != "note"]
    if held and drift.RULE not in result.problem_rules:
        yield (
            f"The run was held back from step {held[0]}, before it could over-optimise its learned "
            "reward. To allow more drift, raise watchdog.health.max_forgetting and "
            "watchdog.health.far_drift."
        )
    controller, target = config.kl.controller, config.kl.final_target or config.kl.target
    if controller != "fixed" and (result.kl or 0) > 2 * target:
        cure = slower if controller == "hold" else "set kl.controller=hold"
        yield f"KL is {result.kl:.2g}, far over its target of {target:g}. To keep to it, {cure}."
    if result.rescored:
        yield "The reward changed during the run. Every score here is by the reward as it is now."
    if result.guesses:
        yield (
            "Responses score as well on other prompts as on their own, so the model knows at most "
            "the form of an answer and which answers are common."
        )


def _cut_off(config: RunConfig, metrics: Sequence[Signals]) -> str | None:
    """`sentiment` asks for a continuation of fixed length, which no response ends by itself."""
    shares = curve.values(metrics, "truncated")
    late = curve.mean(shares[len(shares) // 2 :]) or 0
    if late <= 1 / 2 or config.task == "sentiment":
        return None
    key = "the trainer's limit" if config.command else "rollout.max_response_tokens"
    return (
        f"In the second half of training, {late:.0%} of the responses were cut off at the length "
        f"limit, and scored unfinished. If they should end by themselves, raise {key}."
    )


def winner(study: StudyFolder, purpose: str) -> TrialRecord:
    trials = study.read_trials()
    if best := ranking.best_trial(trials, study.read_confirmation()):
        return best
    reason = " ".join(why_no_winner(study.read_manifest(), trials))
    raise InputError(f"{study.path} has no winner to {purpose}. {reason}")


def why_no_winner(manifest: Manifest, trials: Sequence[TrialRecord]) -> tuple[str, str]:
    """What went wrong, and what to change."""
    ended = [trial for trial in trials if trial.state != "running" and not trial.superseded]
    if not ended:
        return "No trial has finished yet.", "Wait for one, or resume the sweep."
    if all(trial.state == "failed" for trial in ended):
        then = "start a new study" if any(t.steps for t in ended) else "run the sweep again"
        return "Every trial failed.", f"Fix the cause, and {then}. The first: {ended[0].reason}"
    rates = [rate for trial in ended if is_number(rate := trial.params.get("actor.lr"))]
    slower = _smaller_steps(manifest.space.get("actor.lr"))
    slower = f"search actor.lr below {text.setting(min(rates))}" if rates else slower
    if ranking.ranked(trials):
        why = "No candidate stayed healthy and within the KL budget on fresh seeds."
        return why, f"Raise kl.coef, or {slower}."
    over = [t.kl for t in ended if t.healthy and not t.feasible and t.kl is not None]
    if over and manifest.kl_budget is not None:
        return (
            f"No healthy trial stayed within kl_budget={manifest.kl_budget:g}.",
            f"The lowest KL was {text.kl(min(over))}. Raise kl_budget or kl.coef, or {slower}.",
        )
    if any(trial.healthy for trial in ended):
        return "No healthy trial ran to its end with a score.", "Allow more trials or more budget."
    return "No trial ended healthy.", f"Raise kl.coef, or {slower}."


def _smaller_steps(lr: object, step_size: float | None = None) -> str:
    """Under `auto` there is no learning rate to lower."""
    if lr != "auto":
        return "lower actor.lr"
    if step_size is None:
        return "take smaller steps with a watchdog.guard.target_kl below the logged update_kl"
    return f"take smaller steps with watchdog.guard.target_kl={step_size / 4:.1g}"


def _unscored(share: float, config: RunConfig, *, on_test: bool = False) -> str:
    name = _reward_name(config)
    return (
        f"{name[0].upper()}{name[1:]} could not score {share:.0%} of the {'test ' * on_test}"
        "responses. Each counts against the score, but training cannot learn from it. Return a "
        "number, such as 0, for a bad response. incidents.jsonl has the errors."
    )


def _reward_name(config: RunConfig) -> str:
    reward = config.reward
    names = {"function": reward.function, "model": reward.model, "judge.url": reward.judge.url}
    keys = [f"reward.{key}" for key, value in names.items() if value]
    return f"the reward ({', '.join(keys)})" if keys else "the reward"
