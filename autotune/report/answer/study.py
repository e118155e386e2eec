"""The answer for a study: what to use, how much better it is, and how sure that is."""

from collections import Counter

from autotune.config import keys
from autotune.judge import ranking
from autotune.judge.learned import standing
from autotune.report import text
from autotune.report.advice import why_no_winner
from autotune.report.answer import model, reasons
from autotune.report.answer.sentences import Answer, Bar, Command, Fact, command, look_commands
from autotune.report.overview import Overview, outcome
from autotune.store.run_records import RunResult
from autotune.store.study_records import Manifest, Rerun, TrialRecord

_MOST_ON_FRONT = 6


def study_answer(overview: Overview, manifest: Manifest, path: str) -> Answer:
    commands = _commands(overview, manifest, path)
    if (best := overview.best) is None:
        return _without_winner(overview, manifest, commands)
    result = _result(overview, best)
    doubt = _doubt(overview, manifest, best, result) if overview.finished else None
    found, certainty = _certainty(overview, best, doubted=doubt is not None)
    figures = model.score_clause(result)
    if manifest.objective != "score":
        figures = f"{manifest.objective} {text.figure(_measure(overview, best))}; {figures}"
    if result.returned_step == 0:
        found, headline = standing(result), model.headline(result)
    elif doubt:
        found, headline = doubt[0], f"{doubt[1]}. The best is {overview.label(best)}: {figures}."
    elif not overview.finished:
        headline = f"Best so far is {overview.label(best)}: {figures}."
    elif best.baseline == ranking.YOURS:
        headline = f"Keep yours, as the search added nothing to your own settings: {figures}."
    else:
        headline = f"Use {_name(best)}: {figures}."
    outscored = any(t.merit is not None and t.merit > (best.merit or 0) for t in overview.ended)
    said = {
        "How sure": certainty,
        "Baselines": _against_baselines(overview, manifest, best),
        "Why this one": outscored and reasons.why(overview, best),
        "Edge of range": result.returned_step != 0 and _edges(manifest, best),
        "Pareto front": manifest.pareto and _front(overview, manifest),
    }
    facts = [Fact(label, words) for label, words in said.items() if words]
    facts += [*model.model_facts(overview.run(best), best, result), _trial_counts(overview)]
    return Answer(headline, found, facts, _bars(overview, best), commands)


def _result(overview: Overview, best: TrialRecord) -> RunResult:
    """With the means over fresh seeds where there are any: its own seed may have been lucky."""
    result = overview.run(best).read_result()
    result = result or RunResult(status="completed", **best.model_dump(exclude_none=True))
    if (rerun := overview.rerun(best)) is None:
        return result
    # An outside trainer reports one score, and has no test.
    score = "test_score" if best.test_score is not None or result.reward_kind else "score"
    fresh = {score: rerun.mean, f"{score}_error": None}
    return result.model_copy(update=fresh | {"equal_length_gain": rerun.equal_length_gain})


def _name(trial: TrialRecord) -> str:
    if trial.baseline == ranking.YOURS:
        return "your own settings"
    return f"the {trial.baseline} preset" if trial.baseline else f"trial {trial.number}"


def _doubt(
    overview: Overview, manifest: Manifest, best: TrialRecord, result: RunResult
) -> tuple[str, str] | None:
    """Why the best trial cannot be recommended: a standing, and a clause."""
    found = standing(result)
    other = next((trial for trial in ranking.ranked(overview.trials) if trial.learned), None)
    if found == "unclear" and other:
        return found, f"The winner shows no clear gain, though trial {other.number} does"
    # A baseline that ended unhealthy can still win, on fresh seeds.
    if found not in ("healthy", "stopped", "unhealthy"):
        return found, model.VERDICTS[found]
    swept = [] if manifest.space.get("command") else manifest.parameters
    if unlike := keys.incomparable(swept, manifest.space, manifest.objective):
        why = f"{text.listed(unlike)} changes what their {manifest.objective} measures"
        return "unclear", f"The trials cannot be compared, since sweeping {why}"
    if manifest.kl_budget is not None and best.kl is None:
        return "unclear", "The KL budget could not be checked, since the trainer measured no KL"
    rerun = overview.rerun(best)
    if rerun and rerun.failures:
        return "unreliable", "No candidate was healthy on every fresh seed"
    if rerun and 2 * rerun.without_gain > len(rerun.seeds):
        return "unclear", f"No clear gain on {rerun.without_gain} of {len(rerun.seeds)} fresh seeds"
    return None


def _without_winner(overview: Overview, manifest: Manifest, commands: list[Command]) -> Answer:
    facts = [_trial_counts(overview)]
    if not overview.finished or not overview.ended:
        headline = f"No winner yet: {len(overview.ended)} of {overview.asked} trials have ended."
        return Answer(headline, _unfinished(overview), facts, commands=commands)
    why, advice = why_no_winner(manifest, overview.trials)
    facts.insert(0, Fact("Advice", text.sentence(advice)))
    if sick := next((t for t in overview.trials if outcome(t) == "unhealthy" and t.reason), None):
        facts.insert(0, Fact("For example", text.sentence(f"Trial {sick.number}: {sick.reason}")))
    return Answer(f"No winner. {why}", "no winner", facts, commands=commands)


def _unfinished(overview: Overview) -> str:
    return "running" if overview.active else "interrupted"


def _certainty(overview: Overview, best: TrialRecord, *, doubted: bool) -> tuple[str, str]:
    confirmation, rerun = overview.confirmation, overview.rerun(best)
    if confirmation is None or rerun is None:
        said = "Each trial ran on one seed, so the winner may have been lucky."
        return "unconfirmed" if overview.finished else _unfinished(overview), said
    said = f"On {text.count(len(rerun.seeds), 'fresh seed')} it scored {_measured(rerun)}."
    if unaided := overview.rerun(best, settled=True):
        said += f" Without the watchdog, its settled values scored {_measured(unaided)}."
    if tied := [_name(t) for t in overview.trials if t.number in confirmation.tied_with]:
        return "tie", f"It ties with {text.listed(tied)}. {said}"
    return "confirmed", said if doubted else f"Confirmed. {said}"


def _measured(rerun: Rerun) -> str:
    notes = [f"{rerun.failures} failed"] * bool(rerun.failures)
    if rerun.interval:
        notes.insert(0, f"95% interval {' to '.join(map(text.figure, rerun.interval))}")
    return text.figure(rerun.mean) + f" ({'; '.join(notes)})" * bool(notes)


def _measure(overview: Overview, trial: TrialRecord) -> float | None:
    """What trials are compared by: on fresh seeds if they ran, else as the best was measured."""
    rerun = overview.rerun(trial)
    if overview.manifest and overview.manifest.objective != "score":
        return rerun.objective_mean if rerun else trial.objective
    tested = overview.best and overview.best.test_score is not None
    return overview.test_score(trial) if tested or rerun else trial.score


def _rivals(overview: Overview, best: TrialRecord) -> list[TrialRecord]:
    others = (t for t in overview.ended if not t.superseded and t.number != best.number)
    return [trial for trial in others if trial.baseline or overview.rerun(trial)]


def _against_baselines(overview: Overview, manifest: Manifest, best: TrialRecord) -> str:
    ours, clauses = _measure(overview, best), []
    for trial in (trial for trial in _rivals(overview, best) if trial.baseline):
        theirs, rerun = _measure(overview, trial), overview.rerun(trial)
        if trial.state == "failed" or (rerun and theirs is None):
            failed = "failed on every fresh seed" if rerun else "failed"
            clauses.append(f"ahead of {_name(trial)}, which {failed}")
        elif ours is not None and theirs is not None:
            notes = [text.figure(theirs), *_flaws(trial, rerun)]
            # Beating a baseline that had no chance shows little.
            notes += ["its learning rate was too low"] * (trial.why_not_learned == "rate_too_low")
            notes += [f"in only {trial.steps} steps"] * (trial.steps < best.steps)
            clauses.append(f"{text.margin(ours - theirs)} {_name(trial)} ({', '.join(notes)})")
    subject = "It" if manifest.objective == "score" else f"In {manifest.objective}, it"
    return f"{subject} is {text.listed(clauses)}." if clauses else ""


def _flaws(trial: TrialRecord, rerun: Rerun | None) -> list[str]:
    """Why a score does not count for all that it seems."""
    if rerun:
        return [f"{rerun.failures} of {len(rerun.seeds)} seeds failed"] * bool(rerun.failures)
    return [] if trial.feasible else [outcome(trial)]


def _edges(manifest: Manifest, best: TrialRecord) -> str:
    ends = ranking.edges(manifest, best).items()
    beyond = [f"a {'higher' if end == 'upper' else end} {key}" for key, end in ends]
    return f"A wider search may do better, with {text.listed(beyond)}." * bool(beyond)


def _front(overview: Overview, manifest: Manifest) -> str:
    front = ranking.pareto_front(overview.trials)
    points = [f"trial {t.number} ({text.figure(t.merit)} at KL {text.kl(t.kl)})" for t in front]
    if more := points[_MOST_ON_FRONT:]:
        points = [*points[:_MOST_ON_FRONT], f"{len(more)} more"]
    higher = f"a higher validation {manifest.objective}"
    return f"Nothing has both {higher} and a lower KL than {text.listed(points)}." * bool(front)


def _trial_counts(overview: Overview) -> Fact:
    outcomes = Counter(outcome(trial) for trial in overview.trials)
    outcomes[_unfinished(overview)] = outcomes.pop("running", 0)
    outcomes["not started"] = overview.asked - len(overview.trials)
    said = text.listed([f"{times:,} {name}" for name, times in outcomes.most_common() if times > 0])
    if steps := sum(trial.steps for trial in overview.trials):
        said += f"; {text.count(steps, 'step')} in all"
    if helped := sum(trial.interventions > 0 for trial in overview.trials):
        said += f". The watchdog acted in {helped:,} of them"
    return Fact("Trials", f"{said}.")


def _bars(overview: Overview, best: TrialRecord) -> list[Bar]:
    bars = []
    for trial in [*_rivals(overview, best), best] if best.test_score is not None else []:
        score, rerun = overview.test_score(trial), overview.rerun(trial)
        if score is None:
            continue
        name, flaws = trial.baseline or f"trial {trial.number}", _flaws(trial, rerun)
        label = name + "".join(f" ({flaw})" for flaw in flaws)
        interval = rerun.interval if rerun else None
        bar = Bar(label, score, interval, "unhealthy" if flaws else "other")
        bars.append(bar._replace(kind="best") if trial is best else bar)
    if bars and best.initial_test_score is not None:
        bars.insert(0, Bar("starting model", best.initial_test_score, kind="start"))
    return bars


def _commands(overview: Overview, manifest: Manifest, path: str) -> list[Command]:
    commands, sweep = look_commands(path), sweep_arguments(manifest, path)
    if manifest.command and not overview.finished and not overview.active:
        commands.insert(0, command("resume", *sweep))
    if not overview.finished or overview.best is None:
        return commands
    if manifest.command and overview.confirmation is None:
        sweep = [word for word in sweep if word != "--confirm"]
        commands.append(command("rerun the best on fresh seeds", *sweep, "--confirm"))
    return [
        *commands,
        command("train with the best settings", "train", f"{path}/best.yaml"),
        command("for verl; also --to trl or --to model", "export", path, "--to", "verl"),
    ]


def sweep_arguments(manifest: Manifest, path: str) -> list[str]:
    """The recorded command, aimed at wherever the folder is now."""
    words = list(manifest.command)
    words = words[words.index("sweep") + 1 :] if "sweep" in words[:2] else words
    if "--study" in words:
        del words[words.index("--study") : words.index("--study") + 2]
    return ["sweep", *(w for w in words if not w.startswith("--study=")), "--study", path]
