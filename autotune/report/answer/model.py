"""A returned model in words, whether a single run made it or a study's winner."""

from collections import Counter
from collections.abc import Mapping, Sequence

from autotune.judge.learned import Standing, standing
from autotune.pilot import lr_schedule
from autotune.process.redaction import hide
from autotune.report import text
from autotune.report.answer.sentences import Fact
from autotune.report.configs import read_settings
from autotune.report.in_force import SIGNALS, settings_in_force
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, RunResult, Shift, Source, Value
from autotune.store.study_records import TrialRecord
from autotune.watchdog.rules import rule_named, title_of
from trainer.rewards.reward import shorten

VERDICTS: dict[Standing, str] = {
    "healthy": "The run ended healthy",
    "stopped": "The run stopped early, with a healthy model",
    "unclear": "No clear gain was found",
    "no gain": "No gain was found",
    "one answer": "The model learned only the commonest answer",
    "unmeasured": "The model could not be measured, as the reward failed",
    "worse": "Training made the model worse",
    "unhealthy": "Do not use this model: it is not healthy, whatever its score",
    "failed": "The run failed",
}

_MOST_NAMED, _QUOTED_CHARS = 8, 60
_NAMED = {"score/": "set ", "val_reward/": "reward part ", "pass@": "pass@"}
_DEEDS = {
    "undo": ("undid", "undone", "step"),
    "rollback": ("rolled back", "rolled back", "time"),
    "adjust": ("adjusted settings", "adjusted settings", "time"),
    "stop": ("stopped", "stopped", "run"),
}


def headline(result: RunResult) -> str:
    found = standing(result)
    verdict = VERDICTS[found]
    if found == "failed":
        return f"{verdict} after {text.count(result.steps, 'step')}."
    if found == "no gain" and result.returned_step == 0:
        return f"{verdict}: only the starting model was returned."
    if found in ("unhealthy", "unmeasured") or not (figures := score_clause(result)):
        return f"{verdict}."
    return f"{verdict}: {figures}."


def score_clause(result: RunResult) -> str:
    """The most trustworthy score that there is, against the starting model's."""
    if result.test_score is not None:
        return f"test score {text.change(result.initial_test_score, result.test_score)}"
    name = "validation score" if result.validated else "training reward"
    moved = text.change(result.initial_score, result.score)
    return "" if result.score is None else f"{name} {moved}"


def model_facts(run: RunFolder, trial: TrialRecord, result: RunResult) -> list[Fact]:
    settings = read_settings(run)
    stopped = result.reason and result.status != "completed"
    said = {
        "Not healthy": text.sentence("; ".join(result.problems)) if result.problems else "",
        "Why it stopped": text.sentence(result.reason or "") if stopped else "",
        "Advice": " ".join(result.advice),
    }
    if result.returned_step != 0:
        said |= {
            "Score": _meaning(run, result, settings) if result.healthy else "",
            "Validation": _validation(result),
            "Fixed": _shift(result.fixed, "higher"),
            "Broke": _shift(result.broke, "lower") or "None scores lower." * bool(result.fixed),
            "Sample": "" if result.fixed or result.broke else _sample(result),
        }
    said |= {
        "Cost": _cost(result, run.read_origin()),
        "Watchdog": watchdog_sentence(run),
        "Settings": _settings(run, trial, settings),
    }
    return [Fact(label, words) for label, words in said.items() if words]


def _meaning(run: RunFolder, result: RunResult, settings: Mapping[str, Value]) -> str:
    """What the headline's score is a mean of, how it was drawn, and how exact it is."""
    if result.test_score is None and result.score is None:
        return ""
    if result.test_score is None and not result.reward_kind:
        if result.validated:
            return "The trainer's own validation, as it logged it."
        return "The mean training reward of the last steps, since no validation was logged."
    tested, test = result.test_score is not None, run.read_held_out("test")
    prompts = f"{len(test.by_prompt.get('score', ())) or 'the'} test" if test else "the test"
    error = result.test_score_error if tested else result.score_error
    said = f"The mean reward on {prompts if tested else 'the validation'} prompts"
    said += f" (standard error {text.figure(error)})" * (error is not None)
    if settings.get("eval.greedy"):
        said += ", with greedy decoding."
    else:
        temperature = text.setting(settings.get("rollout.temperature", 1))
        said += f", sampled at temperature {temperature}. Greedy decoding may score higher."
    if result.test_unscored and not tested:
        said += " The test score could not be measured, as the reward failed."
    if result.equal_length_gain is not None:
        said += f" At equal response length, the gain is {text.gain(result.equal_length_gain)}."
    return said


def _validation(result: RunResult) -> str:
    """The figures that only validation has, or has from before training as well."""
    shown = [
        f"{kind}{name.removeprefix(prefix)} {text.change(result.initial_named.get(name), value)}"
        for prefix, kind in _NAMED.items()
        for name, value in result.named.items()
        if name.startswith(prefix) and (prefix, value) != ("val_reward/", result.score)
    ]
    if more := shown[_MOST_NAMED:]:
        shown = [*shown[:_MOST_NAMED], f"and {len(more)} more"]
    lacks_start = result.test_score is not None and result.initial_test_score is None
    if shown or lacks_start or not result.healthy:
        shown.insert(0, f"Score {text.change(result.initial_score, result.score)}")
    return f"{'; '.join(shown)}." if shown and result.validated else ""


def _shift(shift: Shift | None, way: str) -> str:
    if shift is None:
        return ""
    before, after = (
        f"{_quoted(one.response)} (reward {text.setting(one.reward)})"
        for one in (shift.before, shift.after)
    )
    many = f"{text.count(shift.prompts, 'validation prompt')} score{'s' * (shift.prompts == 1)}"
    return f"{many} {way}. To {_quoted(shift.after.prompt)} it wrote {before}, and now {after}."


def _sample(result: RunResult) -> str:
    if (sample := result.sample) is None:
        return ""
    said = f"To {_quoted(sample.prompt)} it typically writes {_quoted(sample.response)}"
    if before := result.initial_sample:
        said += f"; the starting model wrote {_quoted(before.response)}"
    return f"{said}."


def _quoted(words: str) -> str:
    return f"“{shorten(' '.join(hide(words).split()), _QUOTED_CHARS)}”"


def _cost(result: RunResult, origin: Source | None) -> str:
    steps, seconds = (origin.step, origin.seconds) if origin else (0, 0.0)
    said = (
        f"{text.count(result.steps - steps, 'step')} in {text.duration(result.seconds - seconds)}"
    )
    said += f", after the earlier run's {steps:,}" * bool(origin)
    if (step := result.returned_step) == 0:
        return f"{said}."
    if step is not None and step < result.steps:
        said += f"; the model is from step {step}, as later ones were worse or not healthy"
    if result.kl is not None:
        said += f". KL from the starting model is {text.kl(result.kl)} nats a token"
    if result.forgetting is not None:
        said += (
            f". Perplexity on unseen text is {text.setting(result.forgetting)} times what it was"
        )
    return f"{said}."


def _settings(run: RunFolder, trial: TrialRecord, settings: Mapping[str, Value]) -> str:
    """What was swept or moved. The schedule that is fitted to `auto`'s rates was never in force."""
    rows = settings_in_force(trial, settings, run.forgiving().read_curves(SIGNALS))
    return ", ".join(
        f"{key}={value}" + "".join(f" ({move})" for move in moves[-1:])
        for key, (value, *moves) in rows.items()
        if key in trial.params or key not in lr_schedule.KEYS[1:]
    )


def watchdog_sentence(run: RunFolder) -> str:
    incidents = [one for one in run.read_incidents() if not is_routine(one)]
    if done := [one for one in incidents if one.action != "note"]:
        return f"It {_deeds(done)}."
    if withheld := [one for one in incidents if one.would in _DEEDS]:
        return f"It only observed; it would have {_deeds(withheld)}."
    off = read_settings(run).get("watchdog.mode") == "off"
    return "It was off." if off else "It had nothing to undo or roll back."


def is_routine(incident: Incident) -> bool:
    """A fixed threshold that was passed, as happens in sound runs too, to no lasting effect.

    It may have moved the KL coefficient, as a controller does. `Settings` gives that range.
    """
    rule = incident.rule
    moved = incident.knobs_after.keys() - {"kl_coef"}
    threshold = rule == "kl_relaxed" or rule_named(rule).row is not None
    acted = (incident.would or incident.action) not in ("note", "adjust")
    return threshold and incident.severity == "note" and not (moved or acted)


def _deeds(incidents: Sequence[Incident]) -> str:
    """Each kind of action, with how often it was taken and why."""
    said = []
    for action, (past, participle, noun) in _DEEDS.items():
        if taken := [one for one in incidents if (one.would or one.action) == action]:
            causes = [title_of(rule) for rule, _ in Counter(i.rule for i in taken).most_common()]
            times = text.count(len(taken), noun)
            times = {"1 time": "once", "2 times": "twice", "1 run": "the run"}.get(times, times)
            verb = participle if taken[0].would else past
            said.append(f"{verb} {times} ({', '.join(causes)})")
    return text.listed(said)
