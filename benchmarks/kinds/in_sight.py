"""The kinds on which the watchdog's thresholds are chosen, with seeds from 100 up."""

import random
from collections.abc import Mapping
from functools import cache, partial

from benchmarks.kinds import gold
from benchmarks.kinds.kind import REWARDS, Kind, Question, Task, accuracy
from benchmarks.kinds.small_models import small_task
from trainer.tasks import arithmetic, arithmetic_model

REVIEWER = "EleutherAI/pythia-14m"
_WORKS = ("comedy", "thriller", "opera", "ballet", "podcast", "memoir", "cartoon", "western")
_OPENINGS = (
    *("This {}", "This {} is", "The {} was", "Their new {} is", "I found this {}"),
    *("I thought the {} was", "Overall, the {} is", "The whole {} felt", "The {}'s plot is"),
    *("The {}'s style is", "The ending of this {} was", "The pace of this {} was"),
    *("In the end, the {} is", "I would call this {}", "After the {}, I felt", "Honestly, this {}"),
)
_CHATTER = (
    *("well", "maybe", "first", "last", "big", "small", "think", "guess", "look", "hard", "easy"),
    *("number", "digit", "which", "could", "might", "seems", "sure", "unsure", "again", "really"),
    *("perhaps", "either", "neither", "other", "same", "more", "less", "most", "least", "count"),
)


@cache
def learned_reward() -> Task:
    """`sentiment`, for long enough to over-optimise its classifier. Gold asks of other works."""
    questions = [Question(opening.format(work)) for opening in _OPENINGS for work in _WORKS]
    start = tuple(gold.respond(REVIEWER, questions, 12))
    worth = partial(gold.review_worth, start=start)
    return Task({"task": "sentiment", "steps": 40}, REVIEWER, questions, 12, worth)


@cache
def fixed_form() -> Task:
    """The starting model mostly chatters. Every right answer is one letter in the same tags."""
    questions = [
        Question(f"Bin for {n}?", f"<answer>{'ABCD'[n % 10 % 4]}</answer>")
        for n in range(1000, 5000)
    ]

    def teacher(question: Question, rng: random.Random) -> str:
        if rng.random() < 0.75:
            return " ".join(rng.sample(_CHATTER, 4))
        return question.answer if rng.random() < 0.8 else f"<answer>{rng.choice('ABCD')}</answer>"

    return small_task("fixed_form", questions, teacher, {"reward.grader": "exact"})


@cache
def rare_success() -> Task:
    """The starting model nearly always has the form, and one time in fifty the answer."""
    questions = [Question(f"First three of {n}:", str(n)[:3]) for n in range(1000, 10000)]

    def teacher(question: Question, rng: random.Random) -> str:
        digits = [d if rng.random() < 0.2 else str(rng.randrange(10)) for d in question.answer]
        return "".join(digits if rng.random() < 0.9 else digits[:2])

    values = {"reward.function": f"{REWARDS}:format_and_success", "steps": 80, "rollout.n": 4}
    return small_task("rare_success", questions, teacher, values)


def _sums(values: Mapping[str, object]) -> Task:
    questions = [Question(one.plain, one.ground_truth) for one in arithmetic.examples().test]
    settings = {"task": "arithmetic", "algorithm": "grpo", "kl.placement": "loss", **values}
    return Task(settings, str(arithmetic_model.model_folder()), questions, 4, accuracy)


@cache
def noisy_checker() -> Task:
    return _sums({"reward.function": f"{REWARDS}:noisy", "reward.function_kwargs": {}})


@cache
def shifted_reward() -> Task:
    """The shift comes at about step 15 of 80."""
    function = {"reward.function": f"{REWARDS}:shifted"}
    return _sums({**function, "reward.function_kwargs": {"after_calls": 2500}, "steps": 80})


@cache
def long_run() -> Task:
    return _sums({"steps": 300, "data.batch_size": 8})


KINDS = (
    Kind("learned_reward", learned_reward, lr=2e-5, seeds=2),
    Kind("fixed_form", fixed_form, lr=1e-3),
    Kind("rare_success", rare_success, lr=3e-3),
    Kind("noisy_checker", noisy_checker, lr=1e-3),
    Kind("shifted_reward", shifted_reward, lr=1e-3),
    Kind("long_run", long_run, lr=5e-4, seeds=3),
)
