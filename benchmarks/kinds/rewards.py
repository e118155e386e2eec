"""The kinds' reward functions, as a user would write them.

Each run passes its own `run`, so that it has its own count of calls and its own noise.
"""

import itertools
import random
import re
from functools import cache


def format_and_success(solution_str, ground_truth):
    """A little for three digits, and full marks for the right three."""
    answer = solution_str.strip()
    return 1.0 if answer == ground_truth else 0.05 if re.fullmatch(r"\d{3}", answer) else 0.0


def noisy(solution_str, ground_truth, run):
    """A checker that is wrong one time in twenty, and differently at each call."""
    return float((solution_str.strip() == ground_truth) != (_noise(run).random() < 0.05))


def shifted(solution_str, ground_truth, run, after_calls):
    """From some point on, every reward is lower by 1. The best response stays the same."""
    return float(solution_str.strip() == ground_truth) - (next(_calls(run)) >= after_calls)


@cache
def _noise(run):
    return random.Random(run.split()[0])


@cache
def _calls(run):
    return itertools.count()
