import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import example
from trainer.data.splits import Splits, hold_out, split
from trainer.errors import InputError


def examples(numbers):
    return tuple(example(f"Question {number}") for number in numbers)


def keys(part):
    return [one.key for one in part]


numbers = st.lists(st.integers(0, 30), max_size=20)


@given(numbers, numbers, numbers, st.integers(1, 9))
def test_no_prompt_is_in_two_sets(train, val, test, size):
    train = examples([*train, *range(100, 110)])
    found = hold_out(Splits(train, examples(val), examples(test)), size)
    held = [*keys(found.val), *keys(found.test)]
    assert len(set(held)) == len(held)
    assert not set(held) & set(keys(found.train))
    assert all(0 < len(part) <= size for part in (found.val, found.test))


@given(st.permutations(range(60)))
def test_the_order_of_rows_does_not_matter(order):
    shuffled, ordered = (hold_out(Splits(examples(one)), 5) for one in (order, range(60)))
    assert (shuffled.val, shuffled.test) == (ordered.val, ordered.test)


def test_more_evaluation_prompts_extend_each_set():
    small, large = (hold_out(Splits(examples(range(200))), size) for size in (5, 20))
    assert set(keys(small.val)) < set(keys(large.val))
    assert set(keys(small.test)) < set(keys(large.test))


def test_a_leak_is_found_through_case_and_spacing_and_counted():
    found = split(Splits(examples(range(20)), val=(example("question  3"),)), 2)
    assert "question 3" not in keys(found.train)
    assert found.notices == ("Left out 1 training rows whose prompt is also held out.",)


def test_one_file_for_validation_and_test_is_divided():
    held = examples(range(100, 110))
    found = hold_out(Splits(examples(range(20)), held, held), 99)
    assert (len(found.train), len(found.val), len(found.test)) == (20, 5, 5)


def test_too_few_prompts():
    with pytest.raises(InputError, match="too few prompts"):
        hold_out(Splits(examples([1, 2, 2])), 8)
