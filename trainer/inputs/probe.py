"""A look at the starting model's responses and their rewards, before compute is spent on them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, pstdev

import torch

from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.data.demonstrations import cells, demonstration
from trainer.data.dialogues import BadRow
from trainer.data.examples import Prompt, answer_text
from trainer.episodes.episode import Episode
from trainer.errors import InputError
from trainer.inputs.causes import constant_cause
from trainer.inputs.setup import Setup, prepare, release_device
from trainer.inputs.sources import reward_config
from trainer.rewards.reward import quoted
from trainer.step.rollout import Rollouts, frozen_rollouts

_RESPONSES, _FEWEST_GROUPS, _LARGEST_GROUP = 32, 8, 8
# A rare reward looks constant at first, so sampling goes on until it varies or these run out.
_MOST_RESPONSES, _MOST_TOKENS = 256, 24_000
_STANDARD_ERRORS = 2.8
"""A gain of this many passes a test at the 5% level four times in five."""
_WORTH_TELLING = 0.25
"""A share of responses that are cut off, or of prompts that are left with anything to teach."""
_SEARCHED_ROWS, _TRIED_COLUMNS = 4096, 8


@dataclass(frozen=True, slots=True)
class Probe:
    rewards: tuple[float, float]
    """The lowest and the highest seen."""
    lines: tuple[str, ...]
    """Plain text for the user, the data's notices included."""


def probe(config: TrainerConfig) -> Probe:
    """Raises `InputError` if the reward always fails, or cannot tell a right answer either."""
    found = _probe(config, prepare(config))
    release_device()
    return found


def _probe(config: TrainerConfig, setup: Setup) -> Probe:
    group, rollouts = min(config.rollout.n, _LARGEST_GROUP), frozen_rollouts(config, setup)
    order = torch.randperm(len(setup.train), generator=torch.Generator().manual_seed(0)).tolist()
    responses = _sample_until_varied(config, setup, rollouts, order, group)
    rewards, asked = _finite(responses), _asked(setup, order, group, len(responses))
    failures = [response.failure for response in responses if response.failure]
    if not rewards:
        found = f"none of {len(responses)} responses could be scored: {failures[0]}"
        raise InputError("\n".join([found, *_prompt_hint(config)]))
    truncated = fmean(not response.ended for response in responses)
    groups = [responses[start : start + group] for start in range(0, len(responses), group)]
    flat = fmean(not _varies(_finite(one)) for one in groups) if group > 1 else None
    gain = _STANDARD_ERRORS * pstdev(rewards) * math.sqrt(2 / len(setup.val))
    summary = (
        f"Untrained, the model's {len(responses)} sampled responses get a mean reward of "
        f"{fmean(rewards):.3g} (lowest {min(rewards):.3g}, highest {max(rewards):.3g})."
    )
    lines = [
        f"Data: {len(setup.train):,} training, {len(setup.val):,} validation and "
        f"{len(setup.test):,} test prompts.",
        *(f"  {notice}" for notice in setup.notices),
        summary,
        *_sample_lines(setup, responses),
        *_turn_lines(config, responses),
    ]
    if truncated > _WORTH_TELLING:
        key = "max_turn_tokens" if config.rollout.max_turn_tokens else "max_response_tokens"
        limit = f"rollout.{key}={config.rollout.turn_tokens}"
        lines.append(f"  {truncated:.0%} of the responses are cut off at {limit}.")
    teaches, teaching = _teaching(config, setup, rollouts, order, rewards)
    if _varies(rewards):
        if flat and 1 - flat < _WORTH_TELLING:
            lines.append(f"  For {flat:.0%} of the prompts, every response gets the same reward.")
        prompts = f"{len(setup.val):,} validation prompts"
        lines.append(f"  With {prompts}, a gain under about {gain:.2g} may be lost in noise.")
        lines += [*_idle_components(setup, responses), *_cautions(config, rewards, flat)]
    elif not teaches:
        lines.append(_constant(config, setup, rollouts, asked, responses, teaching))
    if failures:
        lines.append(f"  {len(failures)} could not be scored. The first: {failures[0]}")
    return Probe((min(rewards), max(rewards)), (*lines, *teaching))


def _asked(setup: Setup, order: Sequence[int], group: int, count: int) -> list[Prompt]:
    return [setup.train[order[number // group % len(order)]] for number in range(count)]


def _sample_until_varied(
    config: TrainerConfig, setup: Setup, rollouts: Rollouts, order: Sequence[int], group: int
) -> list[Episode]:
    generator, responses = torch.Generator().manual_seed(0), list[Episode]()
    shape = max(_RESPONSES // group, _FEWEST_GROUPS) * group, config.rollout.max_response_tokens
    while len(responses) < _MOST_RESPONSES and sum(len(r.tokens) for r in responses) < _MOST_TOKENS:
        prompts = _asked(setup, order, group, len(responses) + shape[0])[len(responses) :]
        responses += rollouts.sample(prompts, torch.rand(shape, generator=generator))
        if _varies(_finite(responses)) or not _finite(responses) or _may_be_constant(config, setup):
            break
    return responses


def _teaching(
    config: TrainerConfig,
    setup: Setup,
    rollouts: Rollouts,
    order: Sequence[int],
    rewards: Sequence[float],
) -> tuple[bool, list[str]]:
    """Whether the run has demonstrations that will be taught, and what to say of them."""

    def scored(column: str, most: int) -> list[Episode]:
        rows = (setup.train[number] for number in order[:_SEARCHED_ROWS])
        try:
            prompts = list(islice((one for one in rows if demonstration(one, column)), most))
        except BadRow:
            return []
        return list(rollouts.demonstrate(prompts, column).values())

    def helps(shown: Sequence[Episode]) -> float:
        return fmean([one.reward > fmean(rewards) for one in shown] or [0])

    if column := config.data.demonstration_column:
        shown = scored(column, _RESPONSES)
        return helps(shown) > 0, list(_demonstration_lines(shown, fmean(rewards)))
    # A bare answer would teach an agent to guess.
    if config.has_episodes or fmean(r > min(rewards) for r in rewards) > _WORTH_TELLING:
        return False, []
    first = setup.train[order[0]]
    names = [k for k, v in cells(first).items() if v != first.messages[-1].content][:_TRIED_COLUMNS]
    tried = {name: scored(name, _FEWEST_GROUPS) for name in names}
    useful = {name: fmean(_finite(shown)) for name, shown in tried.items() if helps(shown) > 1 / 2}
    if not useful or useful[best := max(useful, key=useful.__getitem__)] < max(rewards):
        return False, []
    return False, [
        f"  Few responses earn anything, and the column `{best}` would get {useful[best]:.3g}. To "
        f"teach it where no response is as good, add data.demonstration_column={best}. Do not if "
        "it is a bare final answer and the model should reason first."
    ]


def _demonstration_lines(shown: Sequence[Episode], sampled: float) -> Iterator[str]:
    if scored := _finite(shown):
        yield f"  {len(scored)} of the demonstrations get a mean reward of {fmean(scored):.3g}."
    if disliked := [one for one in shown if not one.reward > sampled]:
        first = disliked[0]
        yield (
            f"  The reward dislikes {len(disliked)} of {len(shown)} demonstrations: they score no "
            "more than the model's own responses, and so will seldom be taught. The first: "
            f"{first.failure or f'{quoted(first.shown)} on {first.prompt.origin}'}"
        )
    if cut := sum(not one.ended for one in shown):
        yield (
            f"  {cut} of {len(shown)} demonstrations do not end within the limit of tokens, "
            "and are taught only that far."
        )


def _turn_lines(config: TrainerConfig, episodes: Sequence[Episode]) -> Iterator[str]:
    if config.has_episodes:
        turns = [turn for one in episodes for turn in one.turns]
        calls, errors = sum(turn.calls for turn in turns), sum(turn.errors for turn in turns)
        yield (
            f"  The episodes have {len(turns)} turns and {calls} tool calls, with {errors} errors; "
            f"{sum(one.out_of_turns for one in episodes)} reach rollout.max_turns."
        )


def _finite(responses: Sequence[Episode]) -> list[float]:
    return [response.reward for response in responses if response.failure is None]


def _varies(rewards: Sequence[float]) -> bool:
    rewards = list(filter(math.isfinite, rewards))
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-6)


def _may_be_constant(config: TrainerConfig, setup: Setup) -> bool:
    """Replay learns from stored responses, which may well beat the starting model's own."""
    return config.reward.allow_constant or (
        config.rollout.engine == "replay"
        and (
            len({response.score for prompt in setup.train for response in prompt.stored}) > 1
            or all(response.score is None for response in setup.train[0].stored)
        )
    )


def _constant(
    config: TrainerConfig,
    setup: Setup,
    rollouts: Rollouts,
    asked: Sequence[Prompt],
    responses: Sequence[Episode],
    teaching: Sequence[str],
) -> str:
    value, count = _finite(responses)[0], len(_finite(responses))
    cause = constant_cause(reward_config(config), responses, value)
    found = f"The reward is constant: all {count} responses score {value:g}. Likely cause: {cause}."
    if _may_be_constant(config, setup):
        return f"  {found}"
    answers = [
        (prompt, [answer])
        for prompt, one in zip(asked[:_RESPONSES], responses, strict=False)
        for answer in _right_answers(config, setup, one, responses)
    ]
    performed = rollouts.perform([one for one, _ in answers], [script for _, script in answers])
    if (best := max(_finite(performed), default=value)) > value:
        return (
            f"  A right answer would score {best:g}, so the reward works. Training has nothing to "
            "learn from until the model finds one; easier prompts would help."
        )
    if failures := [one.failure for one in responses if one.failure]:
        found = (
            f"{count} responses score {value:g}, and the other {len(failures)} could not be "
            f"scored, so they are left out. Give a wrong one a number. The first: {failures[0]}"
        )
    advice = "Nothing can be learned from it; reward.allow_constant=true trains all the same."
    details = [*_sample_lines(setup, responses), *teaching, *_prompt_hint(config)]
    raise InputError("\n".join([found, *details, advice]))


def _right_answers(
    config: TrainerConfig, setup: Setup, response: Episode, others: Sequence[Episode]
) -> list[list[int]]:
    """What the model could have written, within its limit, had it known the answer.

    That is the ground truth, its own response with the truth for each guess, or a stored response.
    """
    texts = [stored.text for stored in response.prompt.stored]
    if truth := _truth(response.prompt):
        labels = sorted({re.escape(_truth(one.prompt)) for one in others} - {""}, reverse=True)
        guess = rf"(?<!\w)(?:\d+(?:[.,]\d+)*|{'|'.join(labels)})(?!\w)"
        texts += [truth, f" {truth}", re.sub(guess, lambda _: truth, response.text)]
    rows = [setup.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return [row[: config.rollout.max_response_tokens] for row in rows if row]


def _truth(prompt: Prompt) -> str:
    truth = prompt.ground_truth
    truth = truth[0] if isinstance(truth, list) and truth else truth
    return answer_text(truth) if isinstance(truth, str | int | float) else ""


def _prompt_hint(config: TrainerConfig) -> Iterator[str]:
    if config.reward.function and not config.reward.with_prompt:
        yield "  If a function expects the prompt in `solution_str`, set reward.with_prompt=true."


def _idle_components(setup: Setup, responses: Sequence[Episode]) -> Iterator[str]:
    names = [part.key for part in setup.reward.parts if part.key]
    for name in dict.fromkeys([*names, *(name for one in responses for name in one.components)]):
        values = [one.components[name] for one in responses if name in one.components]
        if not _varies(values):
            always = f"{values[0]:g} in all {len(values)}" if values else "None in all"
            yield f"  reward/{name} never varies: it is {always} of these responses."


def _sample_lines(setup: Setup, responses: Sequence[Episode]) -> list[str]:
    shown = next(response for response in responses if response.failure is None)
    lines = [f"  The model reads {quoted(shown.prompt.text)}"]
    lines += [f"  The episode goes {quoted(shown.shown)}"] * bool(shown.messages)
    for part in setup.reward.parts:
        name = part.name[0].upper() + part.name[1:]
        lines.append(f"  {name} reads {part.scorer.shown(shown.prompt, shown.text)}")
    return [*lines, f"  That response gets a reward of {shown.reward:.3g}."]


def _cautions(config: TrainerConfig, rewards: Sequence[float], flat: float | None) -> Iterator[str]:
    low, high = config.reward.clip or (-math.inf, math.inf)
    if max(rewards) <= low or min(rewards) >= high:
        yield f"  reward.clip=[{low:g}, {high:g}] makes all of these rewards equal."
    algorithm = algorithm_named(config.algorithm)
    if flat == 1 and algorithm.needs_groups and config.rollout.engine != "replay":
        yield (
            f"  The reward varies only between prompts, and {algorithm.title} learns nothing "
            "from that."
        )
