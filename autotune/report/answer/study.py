"""The answer for a study: what to use, how much better it is, and how sure that is."""

from collections import Counter
from itertools import chain

from autotune.config import keys
from autotune.config.changes import final_values
from autotune.judge import ranking
from autotune.pilot import lr_schedule
from autotune.report import text
from autotune.report.answer import costs, sentences
from autotune.report.answer.sentences import Answer, Bar, Command, Fact, Tone
from autotune.report.configs import read_settings
from autotune.report.overview import Overview, outcome
from autotune.store.study_records import Confirmation, Manifest, Rerun, TrialRecord

_MOST_ON_FRONT = 6
_MOST_INCIDENT_FILES = 100
"""Past this, the watchdog's work is counted from the trials' records, so `status` stays quick."""


def study_answer(overview: Overview, manifest: Manifest, path: str) -> Answer:
    best = overview.best
    closing = [*costs.record_facts(overview), *_watchdog(overview), _trial_counts(overview)]
    if best is None:
        return _without_winner(overview, manifest, path, closing)
    run = overview.run(best)
    result, rerun = run.read_result(), _rerun(overview.confirmation, best)
    doubt = _doubt(overview, manifest, best) if overview.finished else None
    standing, tone, certainty = _certainty(overview, best, doubt is not None)
    facts = [*_comparison(overview, manifest, best), *_tie(overview, manifest, best)]
    facts.append(Fact("How sure", certainty))
    if result:
        facts += sentences.model_facts(result, (rerun or result).equal_length_gain)
        facts += [*costs.cost_facts(result), *costs.advice_facts(result, read_settings(run))]
    if result and result.returned_step == 0:
        headline = "Nothing was learned: the best trial returned only the starting model."
        standing, tone = "no gain", "caution"
    else:
        figures = _figures(overview, manifest, best)
        headline = _recommendation(overview, best, figures)
        if doubt:
            (standing, said), tone = doubt, "caution"
            headline = f"{said} The best is {overview.label(best)}: {figures}."
        if edges := ranking.edge_notes(manifest, best):
            facts.append(Fact("Edge of range", " ".join(edges)))
    return Answer(
        headline,
        standing,
        tone,
        facts=[*facts, *_front(overview, manifest), *_settled(overview, best), *closing],
        settings=sentences.settings_table(best, read_settings(run)),
        bars=_bars(overview, best),
        commands=_commands(overview, manifest, path),
    )


def _figures(overview: Overview, manifest: Manifest, best: TrialRecord) -> str:
    result = overview.run(best).read_result()
    scored_on = "training reward" if result and not result.validated else "validation score"
    gain = sentences.gain_clause(best.initial_test_score, _test_score(overview, best))
    gain = gain or f"{scored_on} {text.figure(best.score)}"
    if manifest.objective == "score":
        return gain
    return f"{manifest.objective} {text.figure(_objective(overview, best))}; {gain}"


def _recommendation(overview: Overview, best: TrialRecord, figures: str) -> str:
    if not overview.finished:
        return f"Best so far is {overview.label(best)}: {figures}."
    if best.baseline == ranking.YOURS:
        return f"Keep yours: nothing beat your own settings ({figures})."
    if best.baseline:
        return f"Use the {best.baseline} preset: {figures}."
    return f"Use trial {best.number}: {figures}."


def _doubt(overview: Overview, manifest: Manifest, best: TrialRecord) -> tuple[str, str] | None:
    """Why the best trial cannot be recommended: a standing, and a sentence."""
    start, end = best.initial_test_score, _test_score(overview, best)
    if best.why_not_learned == "worse":
        return "worse", "Training made the model worse."
    if best.one_answer:
        return "one answer", "The model learned only the commonest answer."
    if best.learned is False or (start is not None and end is not None and end <= start):
        return "no gain", "No gain was found."
    if best.why_not_learned:
        # Of the trials that tie, the one that drifted least wins, and it may have gained least.
        other = next((trial for trial in ranking.ranked(overview.trials) if trial.learned), None)
        if other:
            return "unclear", f"The winner shows no clear gain, though trial {other.number} does."
        return "unclear", "No clear gain was found."
    swept = [] if manifest.space.get("command") else manifest.parameters
    if unlike := keys.incomparable(swept, manifest.space, manifest.objective):
        why = f"{text.listed(unlike)} changes what their {manifest.objective} measures"
        return "unclear", f"The trials cannot be compared: sweeping {why}."
    if manifest.kl_budget is not None and best.kl is None:
        return "unclear", "The KL budget could not be checked: the trainer measured no KL."
    if rerun := _rerun(overview.confirmation, best):
        seeds, failed = len(rerun.seeds), _failures(rerun)
        if failed:
            return "unreliable", "No candidate was sound on every fresh seed."
        if 2 * rerun.without_gain > seeds:
            return "unclear", f"No clear gain on {rerun.without_gain} of {seeds} fresh seeds."
    return None


def _without_winner(
    overview: Overview, manifest: Manifest, path: str, closing: list[Fact]
) -> Answer:
    commands = _commands(overview, manifest, path)
    if not overview.finished or not overview.ended:
        standing = "running" if overview.active else "interrupted"
        headline = f"No winner yet: {len(overview.ended)} of {overview.asked} trials have ended."
        return Answer(headline, standing, "neutral", closing, commands=commands)
    why, _, advice = ranking.why_no_winner(manifest, overview.trials).partition(". ")
    facts = [Fact("What to change", text.sentence(advice))] if advice else []
    unhealthy = [trial for trial in overview.trials if outcome(trial) == "unhealthy"]
    if unhealthy and (reason := unhealthy[0].reason):
        facts.insert(
            0, Fact("For example", f"Trial {unhealthy[0].number}: {text.sentence(reason)}")
        )
    headline = f"No winner. {text.sentence(why)}"
    return Answer(headline, "no winner", "bad", facts + closing, commands=commands)


def _rerun(
    confirmation: Confirmation | None, trial: TrialRecord, settled: bool = False
) -> Rerun | None:
    reruns = confirmation.reruns if confirmation else []
    return next((r for r in reruns if r.number == trial.number and r.settled == settled), None)


def _test_score(overview: Overview, trial: TrialRecord) -> float | None:
    """The mean over fresh seeds where there is one: a trial's own seed may have been lucky."""
    rerun = _rerun(overview.confirmation, trial)
    return rerun.mean if rerun else trial.test_score


def _objective(overview: Overview, trial: TrialRecord) -> float | None:
    """An objective other than the score: on the fresh seeds' test prompts, else on validation."""
    rerun = _rerun(overview.confirmation, trial)
    return rerun.objective_mean if rerun else trial.objective


def _baselines(overview: Overview, best: TrialRecord) -> list[TrialRecord]:
    ranked = (trial for trial in overview.ended if not trial.superseded)
    return [trial for trial in ranked if trial.baseline and trial.number != best.number]


def _comparison(overview: Overview, manifest: Manifest, best: TrialRecord) -> list[Fact]:
    def measure(trial: TrialRecord) -> float | None:
        if manifest.objective != "score":
            return _objective(overview, trial)
        # An outside trainer reports one score, and has no test.
        return trial.score if _test_score(overview, best) is None else _test_score(overview, trial)

    ours, clauses, unfair = measure(best), [], []
    for trial in _baselines(overview, best):
        own = trial.baseline == ranking.YOURS
        name = "your own settings" if own else f"the {trial.baseline} preset"
        theirs, rerun = measure(trial), _rerun(overview.confirmation, trial)
        if handicap := ranking.handicap(manifest, trial, best):
            unfair.append(text.sentence(f"The contest with {name} was not fair: {handicap}"))
        elif trial.state == "failed" or (rerun and theirs is None):
            clauses.append(
                f"ahead of {name}, which failed{' on every fresh seed' if rerun else ''}"
            )
        elif ours is not None and theirs is not None:
            notes = ", ".join([text.figure(theirs), *_flaws(trial, rerun)])
            clauses.append(f"{text.margin(ours - theirs)} {name} ({notes})")
    subject = "It" if manifest.objective == "score" else f"In {manifest.objective}, it"
    said = [f"{subject} is {text.listed(clauses)}."] * bool(clauses) + unfair
    return [Fact("Against baselines", " ".join(said))] if said else []


def _tie(overview: Overview, manifest: Manifest, best: TrialRecord) -> list[Fact]:
    """Why the winner is not the top scorer, or why its rank is not its score's."""
    said = [f"Trials are ranked by {manifest.objective}."] * (manifest.objective != "score")
    rerun = _rerun(overview.confirmation, best)
    close = rerun.comparison if rerun else best.comparison
    if close and close.tied and close.rival_score > close.score:
        said.append(
            f"Trial {close.rival} scored {text.figure(close.rival_score)} on validation, against "
            f"{text.figure(close.score)}, but that is within noise (a standard error of "
            f"{text.figure(close.error)}), and it drifted by a KL of "
            f"{text.figure(close.rival_kl)}, against {text.figure(close.kl)}."
        )
    return [Fact("Why this one", " ".join(said))] if said else []


def _flaws(trial: TrialRecord, rerun: Rerun | None) -> list[str]:
    """Why a score does not count for all that it seems."""
    if rerun:
        failed = _failures(rerun)
        return [f"{failed} of {len(rerun.seeds)} seeds failed"] if failed else []
    return [] if trial.feasible else [outcome(trial)]


def _failures(rerun: Rerun) -> int:
    return round(rerun.failure_rate * len(rerun.seeds))


def _front(overview: Overview, manifest: Manifest) -> list[Fact]:
    front = ranking.pareto_front(overview.trials) if manifest.pareto else []
    points = [
        f"trial {t.number} ({text.figure(t.merit)} at KL {text.figure(t.kl)})"
        for t in front[:_MOST_ON_FRONT]
    ]
    if len(front) > len(points):
        points.append(f"{len(front) - len(points)} more")
    higher = f"a higher validation {manifest.objective}"
    said = f"Nothing has both {higher} and a lower KL than {text.listed(points)}."
    return [Fact("Pareto front", said)] if front else []


def _certainty(overview: Overview, best: TrialRecord, doubt: bool) -> tuple[str, Tone, str]:
    confirmation, rerun = overview.confirmation, _rerun(overview.confirmation, best)
    if confirmation is None or rerun is None:
        result = overview.run(best).read_result()
        said = "Unconfirmed: each trial ran on one seed, so the winner may have been lucky."
        said += sentences.noise_sentence(result) if result else ""
        if overview.finished:
            return "unconfirmed", "caution", said
        return "running" if overview.active else "interrupted", "neutral", said
    evidence = f"On {text.count(len(rerun.seeds), 'fresh seed')} it scored {_measured(rerun)}."
    tied = [overview.label(t) for t in overview.trials if t.number in confirmation.tied_with]
    if tied:
        return "tie", "caution", f"A tie with {text.listed(tied)}. {evidence}"
    return "confirmed", "good", evidence if doubt else f"Confirmed. {evidence}"


def _measured(rerun: Rerun) -> str:
    notes = [f"{_failures(rerun) or 'none'} failed"]
    if rerun.interval:
        low, high = map(text.figure, rerun.interval)
        notes.insert(0, f"95% interval {low} to {high}")
    return f"{text.figure(rerun.mean)} ({'; '.join(notes)})"


def _settled(overview: Overview, best: TrialRecord) -> list[Fact]:
    # `actor.lr: auto` gives a whole schedule, most of which may be as configured.
    planned = final_values({}, best.changes)
    moved = [
        k for k, v in best.settled.items() if k not in lr_schedule.KEYS[1:] and v != planned.get(k)
    ]
    if not moved:
        return []
    said = f"The watchdog moved {text.listed(moved)} during this trial. "
    rerun = _rerun(overview.confirmation, best, settled=True)
    if rerun:
        said += f"From step 0 and without its help, the settled values scored {_measured(rerun)}."
    else:
        said += "best.yaml repeats the sampled values; the settled ones are untested from step 0."
    return [Fact("Settled values", said)]


def _watchdog(overview: Overview) -> list[Fact]:
    trials = overview.trials
    if not trials:
        return []
    helped = [trial for trial in trials if trial.interventions]
    if len(trials) > _MOST_INCIDENT_FILES:
        total = sum(trial.interventions for trial in helped)
        deeds = f"stepped in {text.count(total, 'time')}" if total else None
    else:
        deeds = sentences.watchdog_deeds(chain(*(overview.run(t).read_incidents() for t in trials)))
    if deeds is None:
        return [Fact("Watchdog", sentences.idle_watchdog(read_settings(overview.run(trials[0]))))]
    said = f"It {deeds}"
    if helped and len(overview.ended) == len(trials):
        said += f", in {len(helped):,} of {text.count(len(trials), 'trial')}"
    if helped and overview.best and not overview.best.interventions:
        said += ". The best trial needed no help"
    return [Fact("Watchdog", f"{said}.")]


def _trial_counts(overview: Overview) -> Fact:
    outcomes = Counter(outcome(trial) for trial in overview.trials)
    if outcomes["running"] and not overview.active:
        outcomes["interrupted"] = outcomes.pop("running")
    outcomes["not started"] = overview.asked - len(overview.trials)
    counts = [f"{times:,} {name}" for name, times in outcomes.most_common() if times > 0]
    steps = sum(trial.steps for trial in overview.trials)
    spent = f"; {text.count(steps, 'step')} in all" if steps else ""
    return Fact("Trials", f"{text.listed(counts)}{spent}.")


def _bars(overview: Overview, best: TrialRecord) -> list[Bar]:
    confirmation = overview.confirmation
    rerun_numbers = {rerun.number for rerun in confirmation.reruns} if confirmation else set()
    rivals = [
        trial
        for trial in overview.ended
        if (trial.baseline or trial.number in rerun_numbers)
        and not (trial.number == best.number or trial.superseded)
    ]
    bars = []
    for trial in [*rivals, best] if best.test_score is not None else []:
        score, rerun = _test_score(overview, trial), _rerun(confirmation, trial)
        if score is None:
            continue
        name, flaws = trial.baseline or f"trial {trial.number}", _flaws(trial, rerun)
        label = name + "".join(f" ({flaw})" for flaw in flaws)
        bar = Bar(
            label, score, rerun.interval if rerun else None, "unhealthy" if flaws else "other"
        )
        bars.append(bar._replace(kind="best") if trial is best else bar)
    if bars and best.initial_test_score is not None:
        bars.insert(0, Bar("starting model", best.initial_test_score, kind="start"))
    return bars


def _commands(overview: Overview, manifest: Manifest, path: str) -> list[Command]:
    commands = sentences.look_commands(path)
    if not overview.finished:
        if manifest.command and not overview.active:
            commands.insert(0, sentences.command("resume", *sweep_arguments(manifest, path)))
        return commands
    if overview.best is None:
        return commands
    if manifest.command and overview.confirmation is None:
        arguments = [word for word in sweep_arguments(manifest, path) if word != "--confirm"]
        commands.append(sentences.command("rerun the best on fresh seeds", *arguments, "--confirm"))
    return [
        *commands,
        sentences.command("train with the best settings", "train", f"{path}/best.yaml"),
        sentences.command("for verl; also --to trl or --to model", "export", path, "--to", "verl"),
    ]


def sweep_arguments(manifest: Manifest, path: str) -> list[str]:
    """The recorded command, aimed at wherever the folder is now."""
    words = list(manifest.command)
    words = words[words.index("sweep") + 1 :] if "sweep" in words[:2] else words
    if "--study" in words:
        del words[words.index("--study") : words.index("--study") + 2]
    return ["sweep", *(w for w in words if not w.startswith("--study=")), "--study", path]
