"""Evidence that responses answer their prompts, which outranks any statistic of their text.

Each prompt is scored again with another prompt's response. Right answers lose their reward in the
swap, however alike they look. One answer for every prompt loses nothing.
"""

import random
from statistics import fmean

from autotune.judge.compare import compare
from trainer.interface import Evaluation, filled

_ONE_ANSWER = 0.2
"""Swapped responses change rewards by less than this share of what other prompts do."""
_PROMPTS_A_LABEL = 4


def partners(count: int) -> list[int]:
    """Whose response each prompt gets. Neighbours will not do: a file may be sorted by label."""
    order = random.Random(0).sample(range(count), count)
    following = dict(zip(order, order[1:] + order[:1], strict=True))
    return [following[row] for row in range(count)]


def has_few_labels(policy: Evaluation) -> bool:
    """Whether the commonest answer alone could earn much."""
    return 1 < policy.distinct_answers <= len(policy.rewards) / _PROMPTS_A_LABEL


def answers_its_prompts(policy: Evaluation) -> bool:
    return compare(policy.first_rewards, policy.swapped_rewards or ()).outcome() == "better"


def guesses(policy: Evaluation) -> bool:
    """Whether it has been put to the test, and shown no more than the form of an answer."""
    tested = bool(policy.swapped_rewards) and has_few_labels(policy)
    return tested and not answers_its_prompts(policy)


def reward_reads_prompt(policy: Evaluation) -> bool:
    """Whether one response earns different rewards on different prompts."""
    own, swapped = filled(policy.first_rewards), filled(policy.swapped_rewards or ())
    return bool(swapped) and swapped != [own[row] for row in partners(len(own))]


def gives_one_answer(policy: Evaluation) -> bool:
    """Whether the prompt decides the reward and the response does not, in whatever words."""
    if not policy.swapped_rewards or answers_its_prompts(policy):
        return False
    own, swapped = filled(policy.first_rewards), filled(policy.swapped_rewards)
    by_response = fmean(abs(a - b) for a, b in zip(own, swapped, strict=True))
    by_prompt = fmean(abs(a - own[row]) for a, row in zip(own, partners(len(own)), strict=True))
    return by_response < _ONE_ANSWER * by_prompt
