"""The kinds of task on which the autopilot is designed."""

import random
from collections.abc import Mapping
from functools import cache

from benchmarks.kinds import public, rewards
from benchmarks.kinds.kind import Kind, Question, Task, mean_of, rewarded_by, size
from benchmarks.kinds.learned import topic_task
from benchmarks.kinds.pretrained import pretrained_task
from benchmarks.kinds.small_models import guesses, slips, small_task
from trainer.tasks import arithmetic, arithmetic_model

_CHATTER = (
    *("well", "maybe", "first", "last", "big", "small", "think", "guess", "look", "hard", "easy"),
    *("number", "digit", "which", "could", "might", "seems", "sure", "unsure", "again", "really"),
    *("perhaps", "either", "neither", "other", "same", "more", "less", "most", "least", "count"),
)


def _from_file(name: str, reward, values: Mapping[str, object]) -> Task:
    settings = {**rewarded_by(reward), **values}
    return pretrained_task(name, public.task_file(name), mean_of(reward), settings)


@cache
def places() -> Task:
    """Copy the place out of a weather request."""
    return _from_file("places", rewards.shared_words, size(40, 8, 8, tokens=8))


@cache
def inflect() -> Task:
    """Finish a grammatical analogy, which the starting model hardly ever does."""
    values = size(60, 8, 8, tokens=3)
    return _from_file("inflect", rewards.opening_word, values)


@cache
def intent() -> Task:
    """Name a request's topic, one of three."""
    values = size(40, 8, 8, tokens=1)
    return _from_file("intent", rewards.opening_word, values)


@cache
def about_weather() -> Task:
    """Go on as a request about the weather would."""
    requests = {
        one.prompt.split("Request: ")[1].split("\n")[0]: one.answer == "weather"
        for one in public.task_file("intent")
    }
    openings = {" ".join(text.split()[:4]) for text in public.gsm8k_questions()}
    return topic_task("about_weather", sorted(openings), requests, size(24, 8, 4, tokens=12))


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

    return small_task("fixed_form", questions, teacher, size(40, 8, 8) | {"model.lora_rank": 8})


@cache
def rare_prize() -> Task:
    """The starting model always has the form, and one time in fifty the answer."""
    questions = [Question(f"First three of {n}:", str(n)[:3]) for n in range(1000, 10000)]
    values = size(80, 4, 8) | rewarded_by(rewards.form_and_prize)
    return small_task("rare_prize", questions, slips(0.8), values)


@cache
def common_label() -> Task:
    """Three labels in JSON, one of them right seven times in ten."""
    labels = [f'{{"label": "{label}"}}' for label in ("low", "normal", "high")]
    questions = [
        Question(f"Reading {n:04}:", labels[(n >= 1500) + (n >= 8500)]) for n in range(10000)
    ]
    return small_task("common_label", questions, guesses(0.6, labels), size(16, 16, 8))


def _sums(values: Mapping[str, object]) -> Task:
    questions = [Question(one.plain, one.ground_truth) for one in arithmetic.examples().test]
    settings = {"task": "arithmetic", "eval.prompts": 64, **values}
    return Task(
        settings, str(arithmetic_model.model_folder()), questions, 4, mean_of(rewards.exact)
    )


@cache
def noisy_checker() -> Task:
    return _sums(rewarded_by(rewards.noisy) | {"reward.function_kwargs": {"run": ""}})


@cache
def shifted_reward() -> Task:
    """The shift comes at about step 15 of 60."""
    arguments = {"reward.function_kwargs": {"after_calls": 2500, "run": ""}}
    return _sums({**rewarded_by(rewards.shifted), **arguments, "steps": 60})


@cache
def long_run() -> Task:
    return _sums(size(300, 4, 8))


KINDS = (
    Kind("places", places, 3e-5),
    Kind("inflect", inflect, 3e-5),
    Kind("intent", intent, 3e-5),
    Kind("about_weather", about_weather, 1e-5),
    Kind("fixed_form", fixed_form, 3e-3, public=False),
    Kind("rare_prize", rare_prize, 1e-3, public=False),
    Kind("common_label", common_label, 1e-3, public=False),
    Kind("noisy_checker", noisy_checker, 1e-3, "ppo", public=False),
    Kind("shifted_reward", shifted_reward, 1e-3, public=False),
    Kind("long_run", long_run, 3e-4, public=False),
)
