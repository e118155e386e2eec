"""What stands beside a model's gain in every answer: its cost, its caveats and a sample."""

from collections.abc import Mapping

from autotune.process.redaction import hide
from autotune.report import text
from autotune.report.answer.sentences import Fact, gentler
from autotune.report.overview import Overview
from autotune.store.run_records import RunResult, Value
from trainer.rewards.reward import shorten

_MOST_NAMED, _SAMPLE_CHARS = 8, 200
_NAMED = {"score/": "Validation sets", "val_reward/": "Reward parts", "pass@": "Pass rates"}


def advice_facts(result: RunResult, settings: Mapping[str, Value]) -> list[Fact]:
    """First the likely cause of what went wrong, if anything did."""
    advice, facts = list(result.advice), []
    if result.why_not_learned == "damaged":
        advice = advice[1:]  # The problems say the same.
    elif result.why_not_learned and advice:
        facts.append(Fact("What to change", advice.pop(0)))
    if not facts and (not result.healthy or result.returned_step == 0):
        # These bring their own advice.
        explained = {"over_optimisation", "invalid_reward"} & set(result.problem_rules)
        facts += [] if explained and advice else [gentler(settings)]
    return facts + ([Fact("Caveats", " ".join(advice))] if advice else [])


def cost_facts(result: RunResult) -> list[Fact]:
    if result.returned_step == 0:
        return []
    return [*_named(result), *_cost(result), *_sample(result)]


def record_facts(overview: Overview) -> list[Fact]:
    """What makes the folder's figures less comparable, or less complete, than they seem."""
    facts = [Fact("Changed inputs", " ".join(said))] if (said := overview.accepted) else []
    if damaged := overview.damaged:
        left_out = f"{text.listed(damaged[:_MOST_NAMED])} could not be read"
        facts.append(Fact("Damaged files", f"{left_out}, so a better trial may be missing."))
    return facts


def _cost(result: RunResult) -> list[Fact]:
    said = []
    if result.kl is not None:
        said.append(f"It drifted by a KL of {text.figure(result.kl)} nats a token.")
    if result.forgetting is not None:
        times = f"{result.forgetting:,.2f} times the starting model's"
        said.append(f"Its perplexity on text that it never trained on is {times}.")
    return [Fact("Cost", " ".join(said))] if said else []


def _sample(result: RunResult) -> list[Fact]:
    if (sample := result.sample) is None:
        return []
    said = f"To {_quoted(sample.prompt)} it typically writes {_quoted(sample.response)}"
    if before := result.initial_sample:
        said += f"; the starting model wrote {_quoted(before.response)}"
    return [Fact("Sample", f"{said}.")]


def _named(result: RunResult) -> list[Fact]:
    facts = []
    for prefix, label in _NAMED.items():
        shown = [
            f"{name.split('/', 1)[-1]} {text.figure(value)}"
            + (f" (from {text.figure(start)})" if start is not None else "")
            for name, value in result.named.items()
            if name.startswith(prefix)
            for start in [result.initial_named.get(name)]
        ]
        if more := shown[_MOST_NAMED:]:
            shown = [*shown[:_MOST_NAMED], f"{len(more)} more"]
        facts += [Fact(label, f"{text.listed(shown)}.")] if shown else []
    return facts


def _quoted(words: str) -> str:
    return f"“{shorten(' '.join(hide(words).split()), _SAMPLE_CHARS)}”"
