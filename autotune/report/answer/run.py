"""The answer for a single run."""

from autotune.judge.learned import standing
from autotune.report import text
from autotune.report.answer import model
from autotune.report.answer.sentences import Answer, Bar, Fact, command, look_commands
from autotune.report.overview import Overview
from autotune.store.run_folder import RunFolder


def run_answer(overview: Overview, path: str) -> Answer:
    [trial] = overview.trials
    run, commands = overview.run(trial), look_commands(path)
    if (result := run.read_result()) is None:
        return _unfinished(run, overview.active, path)
    found = standing(result)
    verdict = model.headline(result), found
    if found == "failed":
        facts = [
            Fact("Reason", text.sentence(result.reason or "None was recorded")),
            *[Fact("Watchdog", model.watchdog_sentence(run))] * bool(result.interventions),
            Fact("Log", f"{path}/{run.log_path.name}"),
        ]
        return Answer(*verdict, facts, commands=commands[:1])
    if result.healthy and result.returned_step != 0 and found != "worse":
        export = command("save it for transformers", "export", path, "--to", "model")
        commands += [export] * run.model_path.exists()
    bars = []
    if result.initial_test_score is not None and result.test_score is not None:
        bars = [
            Bar("Starting model", result.initial_test_score, kind="start"),
            Bar(
                "Returned model", result.test_score, kind="best" if result.healthy else "unhealthy"
            ),
        ]
    return Answer(*verdict, model.model_facts(run, trial, result), bars, commands)


def _unfinished(run: RunFolder, active: bool, path: str) -> Answer:
    curves = run.read_curves(("step", "score"))
    step, commands = curves["step"][0][-1] if curves else 0, look_commands(path)
    facts = [Fact("Watchdog", model.watchdog_sentence(run))]
    if "score" in curves:
        steps, scores = curves["score"]
        moved = text.change(scores[0] if scores[1:] else None, scores[-1])
        facts.insert(0, Fact("Validation", f"At step {steps[-1]}, score {moved}."))
    if active:
        return Answer(f"The run is at step {step}.", "running", facts, commands=commands)
    arguments = "train", f"{path}/{run.config_path.name}", "--out", path
    if not curves:
        headline = "No step has been recorded in this folder."
        return Answer(headline, "not started", [], commands=[command("start", *arguments)])
    headline = f"The run was interrupted after step {step}, and can be resumed."
    commands.insert(0, command("resume", *arguments))
    return Answer(headline, "interrupted", facts, commands=commands)
