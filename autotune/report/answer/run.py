"""The answer for a single run."""

from collections.abc import Mapping

from autotune.report import text
from autotune.report.answer import costs, sentences
from autotune.report.answer.sentences import Answer, Bar, Fact, Tone
from autotune.report.configs import read_settings
from autotune.report.overview import Overview
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult, Value


def run_answer(overview: Overview, path: str) -> Answer:
    run = overview.run(overview.trials[0])
    result, settings = run.read_result(), read_settings(run)
    deeds = sentences.watchdog_deeds(run.read_incidents())
    watchdog = Fact("Watchdog", f"It {deeds}." if deeds else sentences.idle_watchdog(settings))
    if result is None:
        return _unfinished(run, overview.active, watchdog, path)
    if result.status == "failed":
        reason = Fact("Reason", text.sentence(result.reason or "None was recorded"))
        log = Fact("Log", f"{path}/{run.log_path.name}")
        headline = f"The run failed after {text.count(result.steps, 'step')}."
        facts = [reason, *([watchdog] if deeds else []), log]
        return Answer(headline, "failed", "bad", facts, commands=sentences.look_commands(path)[:1])
    commands = sentences.look_commands(path)
    if result.healthy and run.model_path.exists():
        commands.append(sentences.command("the trained model", "export", path, "--to", "model"))
    return Answer(
        *_verdict(result),
        facts=[*_facts(result, settings), *costs.record_facts(overview), watchdog],
        settings=sentences.settings_table(overview.trials[0], settings),
        bars=_bars(result),
        commands=commands,
    )


def _verdict(result: RunResult) -> tuple[str, str, Tone]:
    if not result.healthy:
        return "Do not use this model: it is not healthy, whatever its score.", "unhealthy", "bad"
    if result.returned_step == 0:
        return (
            "The run learned nothing: only the starting model was returned.",
            "no gain",
            "caution",
        )
    gain = sentences.gain_clause(result.initial_test_score, result.test_score)
    ending = f": {gain}." if gain else "."
    if result.why_not_learned == "unscored":
        return "The model could not be measured, as the reward failed.", "unmeasured", "caution"
    if result.why_not_learned == "worse":
        return f"Training made the model worse{ending}", "worse", "bad"
    if result.one_answer:
        return f"The model learned only the commonest answer{ending}", "one answer", "caution"
    if result.test_unscored and result.test_score is None:
        ending = ", but its test score could not be measured, as the reward failed."
    if result.learned is False:
        return f"The run learned nothing, though its model is sound{ending}", "no gain", "caution"
    if result.why_not_learned:
        return f"It is unclear whether the run learned anything{ending}", "unclear", "caution"
    if result.status == "stopped":
        return f"The run stopped early with a healthy model{ending}", "stopped", "caution"
    return f"The run ended healthy{ending}", "healthy", "good"


def _facts(result: RunResult, settings: Mapping[str, Value]) -> list[Fact]:
    facts = []
    if result.problems:
        facts.append(Fact("Not healthy", text.sentence("; ".join(result.problems))))
    if result.reason:
        facts.append(Fact("Why it stopped", text.sentence(result.reason)))
    facts += costs.advice_facts(result, settings)
    scored_on = "validation" if result.validated else "training reward"
    scores = [
        f"{split} {text.figure(end)}" + ("" if start is None else f" (from {text.figure(start)})")
        for split, start, end in (
            ("test", result.initial_test_score, result.test_score),
            (scored_on, result.initial_score, result.score),
        )
        if end is not None
    ]
    if scores:
        said = f"{', '.join(scores).capitalize()}.{sentences.noise_sentence(result)}"
        facts.append(Fact("Score", said))
    if result.returned_step != 0:
        facts += sentences.model_facts(result, result.equal_length_gain)
    spent = f"{text.count(result.steps, 'step')} in {text.duration(result.seconds)}."
    return [*facts, *costs.cost_facts(result), Fact("Compute", spent)]


def _bars(result: RunResult) -> list[Bar]:
    if result.initial_test_score is None or result.test_score is None:
        return []
    return [
        Bar("Starting model", result.initial_test_score, kind="start"),
        Bar("Returned model", result.test_score, kind="best" if result.healthy else "unhealthy"),
    ]


def _unfinished(run: RunFolder, active: bool, watchdog: Fact, path: str) -> Answer:
    curves = run.read_curves(("step", "score"))
    step = curves["step"][0][-1] if curves else 0
    facts = [watchdog]
    if scored := list(zip(*curves.get("score", ()), strict=True)):
        points = [
            f"{text.figure(score)} at step {at}" for at, score in scored[:1] + scored[1:][-1:]
        ]
        facts.insert(0, Fact("Score", f"Validation {', '.join(points)}."))
    commands = sentences.look_commands(path)
    if active:
        return Answer(f"The run is at step {step}.", "running", "neutral", facts, commands=commands)
    config = f"{path}/{run.config_path.name}"
    commands.insert(
        0, sentences.command("resume" if curves else "start", "train", config, "--out", path)
    )
    if not curves:
        headline = "No step has been recorded in this folder."
        return Answer(headline, "not started", "neutral", [], commands=commands[:1])
    headline = f"The run was interrupted after step {step}, and can be resumed."
    return Answer(headline, "interrupted", "caution", facts, commands=commands)
