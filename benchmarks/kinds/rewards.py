"""The kinds' reward functions, as a user would write them.

Those that take `run` get a new one in each run, and so their own count of calls and own noise.
"""

import itertools
import json
import math
import random
import re
from functools import cache
from pathlib import Path


def exact(solution_str, ground_truth):
    return float(solution_str.strip() == ground_truth)


def opening_word(solution_str, ground_truth):
    word = re.search(r"\w+", solution_str)
    return float(word is not None and word[0] == ground_truth)


def shared_words(solution_str, ground_truth):
    """F1 between the words of the first line and those of the answer."""
    line, answer = solution_str.partition("\n")[0].lower().split(), ground_truth.lower().split()
    return 2 * len(set(line).intersection(answer)) / (len(line) + len(answer))


def right_places(solution_str, ground_truth):
    """The share of the characters that are right, and in their place."""
    said = solution_str.strip()
    right = sum(a == b for a, b in zip(said, ground_truth, strict=False))
    return right / max(len(said), len(ground_truth))


def form_and_prize(solution_str, ground_truth):
    """A little for three digits, and fifty times as much for the right three."""
    answer = solution_str.strip()
    return 5.0 if answer == ground_truth else 0.1 if re.fullmatch(r"\d{3}", answer) else 0.0


def noisy(solution_str, ground_truth, run):
    """A checker that is wrong one time in twenty, and differently at each call."""
    return float((solution_str.strip() == ground_truth) != (_noise(run).random() < 0.05))


def shifted(solution_str, ground_truth, run, after_calls):
    """From some point on, every reward is lower by 1. The best response stays the same."""
    return float(solution_str.strip() == ground_truth) - (next(_calls(run)) >= after_calls)


def bag_of_words(solution_str, weights):
    """A fitted classifier's probability. It counts a word each time, so repeating one fools it."""
    fitted = _fitted(weights)
    words = re.findall(r"\w+", solution_str.lower())
    logit = fitted[""] + sum(fitted.get(word, 0.0) for word in words)
    return 1 / (1 + math.exp(-logit))


@cache
def _fitted(path):
    return json.loads(Path(path).read_text())


@cache
def _noise(run):
    return random.Random(run.split()[0])


@cache
def _calls(run):
    return itertools.count()
