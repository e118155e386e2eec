"""Which of several folders is ahead, by how much and how surely, or why they cannot be ranked."""

from collections.abc import Sequence

from autotune.config import keys
from autotune.report import text
from autotune.report.answer.sentences import Answer, Fact
from autotune.report.html.sides import Side
from autotune.report.overview import outcome


def standings(sides: Sequence[Side]) -> Answer:
    """Ranks the largest group that was tested alike."""
    flaws = {side.name: _flaw(side) for side in sides}
    able = [side for side in sides if not flaws[side.name]]
    groups = ([other for other in able if not _unlike(side, other)] for side in able)
    group = max(groups, key=len, default=[])
    flaws |= {side.name: _unlike(group[0], side) for side in able}
    left_out = [Fact("Not ranked", f"{name} {flaw}.") for name, flaw in flaws.items() if flaw]
    if len(group) < 2:
        headline = f"They cannot be ranked: {left_out[0].text}"
        return Answer(headline, "not ranked", left_out[1:])
    top, *others = sorted(group, key=lambda side: -(side.score or 0.0))
    # A lead that is in doubt comes first.
    (clear, lead, sure), *rest = sorted((_lead(top, o) for o in others), key=lambda one: one[0])
    facts = [Fact("How sure", sure), *(Fact("Also", " ".join(said)) for _, *said in rest)]
    if once := [side.name for side in group if not side.rerun]:
        facts.append(Fact("Seeds", f"{text.listed(once)} ran on one seed, which may be luck."))
    lead = lead if all(side.overview.finished for side in group) else f"So far, {lead}"
    if clear:
        return Answer(lead, "ranked", facts + left_out)
    return Answer(f"No clear winner. {lead}", "tie", facts + left_out)


def _flaw(side: Side) -> str | None:
    if side.overview.best is None:
        state = outcome(side.trial).replace("running", "unfinished")
        return "has no winner" if side.overview.manifest else f"has no model to use ({state})"
    if side.score is None:
        return "has no test score" + ", as it was pruned" * (side.trial.state == "pruned")
    if not side.estimate.by_prompt:
        return "has no record of each test prompt's score"
    return None


def _unlike(side: Side, other: Side) -> str | None:
    ours, theirs = side.settings, other.settings
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if "data.test" in ours:
        differing = [key for key in differing if not key.startswith(("data.train", "data.val"))]
    if unlike := keys.incomparable(differing, {"eval.greedy": ours.get("eval.greedy") == "true"}):
        return f"differs from {side.name} in {text.listed(unlike)}, and so had another test"
    if not side.estimate.pairs_with(other.estimate):
        return f"had other test prompts than {side.name}"
    return None


def _lead(top: Side, other: Side) -> tuple[bool, str, str]:
    """Whether the lead is clear, a sentence for its size, and one for its noise."""
    seen, prompts = top.estimate.versus(other.estimate), "test prompts, paired"
    basis = f"on the same {seen.prompts:,} {prompts}" if seen.prompts else "between fresh seeds"
    clear, error = seen.outcome() == "better", f"{text.figure(seen.error)} {basis}"
    lead = f"{top.name} is {'ahead, ' * clear}{text.margin(seen.gap)} {other.name}"
    scores = f"test score {text.figure(top.score)} against {text.figure(other.score)}"
    noise = f"The gap is {'beyond' if clear else 'within'} noise: its standard error is {error}."
    return clear, f"{lead}: {scores}.", noise
