"""A look at the starting model's responses and their rewards, before compute is spent on them."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.data.examples import Prompt, answer_text
from trainer.errors import InputError
from trainer.inputs.setup import Setup, prepare, release_device
from trainer.inputs.sources import reward_config
from trainer.models.policy import Policy
from trainer.rewards.causes import constant_cause
from trainer.rewards.function import FunctionScorer
from trainer.rewards.reward import Failure, Reward, quoted
from trainer.rollout.stops import StopStrings
from trainer.step.batch import unpadded

_RESPONSES, _FEWEST_GROUPS, _LARGEST_GROUP = 32, 8, 8
# A rare reward looks constant at first, so sampling goes on until it varies or these run out.
_MOST_RESPONSES, _MOST_TOKENS = 256, 24_000
_STANDARD_ERRORS = 2.8
"""A gain of this many passes a test at the 5% level four times in five."""
_WORTH_TELLING = 0.25
"""A share of responses that are cut off, or of prompts that are left with anything to teach."""


@dataclass(frozen=True, slots=True)
class Probe:
    rewards: tuple[float, float]
    """The lowest and the highest seen."""
    lines: tuple[str, ...]
    """Plain text for the user, the data's notices included."""


@dataclass(frozen=True, slots=True)
class _Response:
    prompt: Prompt
    text: str
    tokens: int
    ended: bool
    reward: float
    failure: Failure | None
    components: Mapping[str, float]


def probe(config: TrainerConfig) -> Probe:
    """Raises `InputError` if the reward always fails, or cannot tell a right answer either."""
    found = _probe(config, prepare(config))
    release_device()
    return found


def _probe(config: TrainerConfig, setup: Setup) -> Probe:
    group = min(config.rollout.n, _LARGEST_GROUP)
    responses = _sample_until_varied(config, setup, group)
    rewards = _finite(responses)
    failures = [response.failure for response in responses if response.failure]
    if not rewards:
        _refuse_if_prompt_expected(config, setup, responses)
        raise InputError(f"none of {len(responses)} responses could be scored: {failures[0]}")
    truncated = statistics.fmean(not response.ended for response in responses)
    groups = [responses[start : start + group] for start in range(0, len(responses), group)]
    flat = statistics.fmean(not _varies(_finite(one)) for one in groups) if group > 1 else None
    gain = _STANDARD_ERRORS * statistics.pstdev(rewards) * math.sqrt(2 / len(setup.val))
    summary = (
        f"Untrained, the model's {len(responses)} sampled responses get a mean reward of "
        f"{statistics.fmean(rewards):.3g} (lowest {min(rewards):.3g}, highest {max(rewards):.3g})."
    )
    lines = [*_data_lines(setup), summary, *_sample_lines(setup, responses)]
    if truncated > _WORTH_TELLING:
        limit = f"rollout.max_response_tokens={config.rollout.max_response_tokens}"
        lines.append(f"  {truncated:.0%} of the responses are cut off at {limit}.")
    if _varies(rewards):
        if flat and 1 - flat < _WORTH_TELLING:
            lines.append(f"  For {flat:.0%} of the prompts, every response gets the same reward.")
        prompts = f"{len(setup.val):,} validation prompts"
        lines.append(f"  With {prompts}, a gain under about {gain:.2g} may be lost in noise.")
        lines += [*_idle_components(setup, responses), *_cautions(config, rewards, flat)]
    else:
        lines.append(_constant(config, setup, responses, truncated))
    if failures:
        lines.append(f"  {len(failures)} could not be scored. The first: {failures[0]}")
    return Probe((min(rewards), max(rewards)), tuple(lines))


def _sample_until_varied(config: TrainerConfig, setup: Setup, group: int) -> list[_Response]:
    model = config.model
    if config.workers > 1 and config.strategy == "fsdp2" and not model.adapter:
        # Fresh adapters change no output, and spare this one process a trainable copy.
        model = model.model_copy(update={"lora_rank": 1})
    policy = Policy(model, setup.model_path, stop_tokens=setup.stop_tokens)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(setup.train), generator=generator).tolist()
    count = max(_RESPONSES // group, _FEWEST_GROUPS)
    responses: list[_Response] = []
    while len(responses) < _MOST_RESPONSES and sum(r.tokens for r in responses) < _MOST_TOKENS:
        first = len(responses) // group
        prompts = [
            setup.train[order[(first + n // group) % len(order)]] for n in range(count * group)
        ]
        uniforms_BT = torch.rand(
            len(prompts), config.rollout.max_response_tokens, generator=generator
        )
        responses += _respond(config, setup, policy, prompts, uniforms_BT)
        if _varies(_finite(responses)) or not _finite(responses) or _may_be_constant(config, setup):
            break
    return responses


def _respond(
    config: TrainerConfig,
    setup: Setup,
    policy: Policy,
    prompts: Sequence[Prompt],
    uniforms_BT: torch.Tensor,
) -> Iterator[_Response]:
    rollout = config.rollout
    sampled = policy.sample(
        [prompt.tokens for prompt in prompts],
        uniforms_BT,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        strings=StopStrings(rollout.stop, setup.decode) if rollout.stop else None,
    )
    tokens = unpadded(sampled.sequences)
    texts = setup.decode(tokens)
    scores = setup.reward.score(prompts, texts)
    failures = {failure.row: failure for failure in scores.failures}
    for row, prompt in enumerate(prompts):
        outcome = scores.values[row], failures.get(row), scores.components[row]
        yield _Response(prompt, texts[row], len(tokens[row]), bool(sampled.ended_B[row]), *outcome)


def _finite(responses: Sequence[_Response]) -> list[float]:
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
    config: TrainerConfig, setup: Setup, responses: Sequence[_Response], truncated: float
) -> str:
    value, count = _finite(responses)[0], len(_finite(responses))
    cause = constant_cause(
        reward_config(config),
        [response.prompt for response in responses],
        [response.text for response in responses],
        value,
        truncated,
    )
    found = f"The reward is constant: all {count} responses score {value:g}. Likely cause: {cause}."
    if _may_be_constant(config, setup):
        return f"  {found}"
    answers = [
        (one.prompt, answer)
        for one in responses[:_RESPONSES]
        for answer in _right_answers(config, setup, one, responses)
    ]
    scores = setup.reward.score([one for one, _ in answers], [text for _, text in answers])
    if (best := max(filter(math.isfinite, scores.values), default=value)) > value:
        return (
            f"  A right answer would score {best:g}, so the reward works. Training has nothing to "
            "learn from until the model finds one; easier prompts would help."
        )
    _refuse_if_prompt_expected(config, setup, responses)
    if failures := [one.failure for one in responses if one.failure]:
        found = (
            f"{count} responses score {value:g}, and the other {len(failures)} could not be "
            f"scored, so they are left out. Give a wrong one a number. The first: {failures[0]}"
        )
    advice = "Nothing can be learned from it; reward.allow_constant=true trains all the same."
    raise InputError("\n".join([found, *_sample_lines(setup, responses), advice]))


def _right_answers(
    config: TrainerConfig, setup: Setup, response: _Response, others: Sequence[_Response]
) -> list[str]:
    """What the model could have written, within its limit, had it known the answer.

    That is the ground truth, its own response with the truth for each guess, or a stored response.
    """
    texts = [stored.text for stored in response.prompt.stored]
    if truth := _truth(response.prompt):
        labels = sorted({re.escape(_truth(one.prompt)) for one in others} - {""}, reverse=True)
        guess = rf"(?<!\w)(?:\d+(?:[.,]\d+)*|{'|'.join(labels)})(?!\w)"
        texts += [truth, f" {truth}", re.sub(guess, lambda _: truth, response.text)]
    rows = [setup.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return setup.decode([row[: config.rollout.max_response_tokens] for row in rows])


def _truth(prompt: Prompt) -> str:
    truth = prompt.ground_truth
    truth = truth[0] if isinstance(truth, list) and truth else truth
    return answer_text(truth) if isinstance(truth, str | int | float) else ""


def _refuse_if_prompt_expected(
    config: TrainerConfig, setup: Setup, responses: Sequence[_Response]
) -> None:
    """A function may tell responses to one prompt apart only with that prompt before them."""
    for part in () if config.reward.with_prompt else setup.reward.parts:
        if not (isinstance(part.scorer, FunctionScorer) and part.scorer.signature.style == "verl"):
            continue
        for one, other in zip(responses[:_RESPONSES], reversed(responses), strict=False):
            texts = [one.text, other.text, *_right_answers(config, setup, one, responses)]
            prompts, whole = [one.prompt] * len(texts), [one.prompt.text + text for text in texts]
            joined, alone = (Reward((part,)).score(prompts, given) for given in (whole, texts))
            if _varies(joined.values) and not _varies(alone.values):
                raise InputError(
                    f"{part.name} tells responses apart only with the prompt before them, as "
                    "early forks of verl pass it; set reward.with_prompt=true"
                )


def _idle_components(setup: Setup, responses: Sequence[_Response]) -> Iterator[str]:
    names = [part.key for part in setup.reward.parts if part.key]
    for name in dict.fromkeys([*names, *(name for one in responses for name in one.components)]):
        values = [one.components[name] for one in responses if name in one.components]
        if not _varies(values):
            always = f"{values[0]:g} in all {len(values)}" if values else "None in all"
            yield f"  reward/{name} never varies: it is {always} of these responses."


def _data_lines(setup: Setup) -> list[str]:
    sizes = (
        f"{len(setup.train):,} training, {len(setup.val):,} validation and {len(setup.test):,} test"
    )
    return [f"Data: {sizes} prompts.", *(f"  {notice}" for notice in setup.notices)]


def _sample_lines(setup: Setup, responses: Sequence[_Response]) -> list[str]:
    shown = next(response for response in responses if response.failure is None)
    lines = [f"  The model reads {quoted(shown.prompt.text)}"]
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
