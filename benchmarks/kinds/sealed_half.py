"""The kinds of task that only a finished design is run on.

A design that is changed after its results here were seen needs a new sealed half.
"""

import random
import re
from functools import cache

from sklearn.datasets import load_digits

from benchmarks.kinds import public, rewards
from benchmarks.kinds.kind import Kind, Question, Task, mean_of, rewarded_by, size
from benchmarks.kinds.learned import topic_task
from benchmarks.kinds.pretrained import pretrained_task
from benchmarks.kinds.small_models import guesses, slips, small_task


@cache
def copy_opening() -> Task:
    """Copy the first five words of a GSM8K question."""
    questions = [
        Question(f"Text: {' '.join(words[:9])}\nStart:", " ".join(words[:5]))
        for words in map(str.split, public.gsm8k_questions())
    ]
    values = size(32, 8, 8, tokens=6) | rewarded_by(rewards.shared_words)
    return pretrained_task("copy_opening", questions, mean_of(rewards.shared_words), values)


@cache
def find_number() -> Task:
    """Give the one number in a short sentence of GSM8K, with LoRA."""
    questions = [
        Question(f"{sentence}\nThe number is", numbers[0])
        for sentence in public.gsm8k_sentences()
        if len(numbers := re.findall(r"\d+", sentence)) == 1 and len(sentence) < 110
    ]
    values = size(32, 8, 8, tokens=2) | rewarded_by(rewards.opening_word) | {"model.lora_rank": 8}
    return pretrained_task("find_number", questions, mean_of(rewards.opening_word), values)


@cache
def asks_or_tells() -> Task:
    """Whether the opening of a GSM8K sentence is that of a question. A quarter are."""
    questions = [
        Question(f"{' '.join(text.split()[:6])}\nIs it a question, yes or no? The answer is", word)
        for text in public.gsm8k_sentences()
        for word in ["yes" if text.endswith("?") else "no"]
    ]
    values = size(32, 8, 16, tokens=1) | rewarded_by(rewards.opening_word)
    return pretrained_task("asks_or_tells", questions, mean_of(rewards.opening_word), values)


@cache
def about_money() -> Task:
    """Go on as a GSM8K sentence with a price in it would."""
    sentences = {text: "$" in text for text in public.gsm8k_sentences()}
    openings = {" ".join(text.split()[:3]) for text in sentences}
    return topic_task("about_money", sorted(openings), sentences, size(20, 16, 2, tokens=12))


@cache
def digits() -> Task:
    """UCI's handwritten digits, at 4 by 4 pixels."""
    data = load_digits()
    pixels = (data.images.reshape(-1, 4, 2, 4, 2).sum((2, 4)) // 7).astype(int).reshape(-1, 16)
    questions = [
        Question(f"{''.join(map(str, row))}=", str(label))
        for row, label in zip(pixels, data.target, strict=True)
    ]
    return small_task("digits", questions, guesses(0.6, "0123456789"), size(16, 32, 4))


@cache
def gcd() -> Task:
    rows = public.gym("gcd", 4000, max_value=99)
    questions = [
        Question("gcd {:02} {:02}=".format(*row["metadata"]["numbers"]), row["answer"])
        for row in rows
    ]
    return small_task("gcd", questions, slips(0.5), size(40, 16, 4))


@cache
def number_sorting() -> Task:
    """Partial credit for each character."""
    limits = {"min_numbers": 5, "max_numbers": 5, "min_value": 0, "max_value": 9, "max_decimals": 0}
    questions = [
        Question(
            f"{about['direction']} {''.join(about['original_numbers'])}=".replace(".0", ""),
            "".join(about["sorted_numbers"]).replace(".0", ""),
        )
        for about in (row["metadata"] for row in public.gym("number_sorting", 4000, **limits))
    ]
    return small_task("number_sorting", questions, slips(0.5), size(40, 8, 8), rewards.right_places)


@cache
def base_conversion() -> Task:
    """From base 2 to base 4, which the starting model seldom gets wholly right."""
    limits = {"min_base": 2, "max_base": 4, "min_value": 1024, "max_value": 4095}
    questions = [
        Question(f"{about['source_repr']}=", about["target_repr"])
        for about in (row["metadata"] for row in public.gym("base_conversion", 12000, **limits))
        if (about["source_base"], about["target_base"]) == (2, 4)
    ]
    return small_task("base_conversion", questions, slips(0.45), size(100, 8, 4))


@cache
def count_bits() -> Task:
    """The starting model is already good, and the run is long, with small batches."""
    rows = public.gym("count_bits", 4000, min_n=2048, max_n=4095)
    questions = [Question(f"{row['metadata']['n']:b}=", row["answer"]) for row in rows]
    return small_task("count_bits", questions, slips(0.15), size(300, 4, 4))


@cache
def long_copy() -> Task:
    """Responses of 64 tokens: a number of nine digits, written out seven times."""
    numbers = map(str, random.Random(0).sample(range(10**8, 10**9), 3000))
    questions = [Question(f"{number}=", number * 7) for number in numbers]
    return small_task("long_copy", questions, slips(0.3), size(24, 4, 8), rewards.right_places)


KINDS = (
    Kind("copy_opening", copy_opening, 3e-5),
    Kind("find_number", find_number, 3e-4),
    Kind("asks_or_tells", asks_or_tells, 3e-5),
    Kind("about_money", about_money, 1e-5, "ppo"),
    Kind("digits", digits, 1e-3),
    Kind("gcd", gcd, 1e-3, "ppo"),
    Kind("number_sorting", number_sorting, 1e-3),
    Kind("base_conversion", base_conversion, 1e-3),
    Kind("count_bits", count_bits, 3e-4),
    Kind("long_copy", long_copy, 1e-3, public=False),
)
