from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import example
from trainer.data.compact import Examples
from trainer.data.history import History, marks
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


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=30))
def test_rows_that_are_written_the_same_or_read_the_same_stay_together(pairs):
    pairs = [*pairs, *((number, number) for number in range(100, 110))]
    rows = Examples(replace(examples([n])[0], ground_truth=(n, r)) for n, r in pairs)
    for place, (_, reading) in enumerate(pairs):
        rows.readings[place] = reading
    found = split(Splits(rows), 5)
    for mark in range(2):
        sets = [{one.ground_truth[mark] for one in s} for s in (found.train, found.val, found.test)]
        assert sum(map(len, sets)) == len(set().union(*sets))


def after(splits, steps):
    """The history of a model that has been trained on the first `steps` prompts of `splits`."""
    return splits.history.adding(trained=marks(splits.train)[:steps])


runs = st.tuples(
    st.sets(st.integers(0, 99), min_size=20),
    st.sets(st.integers(80, 119), max_size=9),
    st.integers(1, 20),
    st.integers(0, 100),
)


@given(st.lists(runs, min_size=2, max_size=4))
def test_a_model_is_never_tested_on_what_it_learned_nor_taught_what_was_held_out(chain):
    history, trained, held = History(), set(), set()
    for train, val, size, steps in chain:
        try:
            found = hold_out(Splits(examples(train), examples(val), history=history), size)
        except InputError:
            assert trained or val  # Only then can there be too little to hold out.
            return
        assert found.val and found.test
        held |= {*keys(found.val), *keys(found.test)}
        assert not held & {*trained, *keys(found.train)}
        trained |= set(keys(found.train[:steps]))
        history = after(found, steps)


@given(runs)
def test_a_runs_own_history_leaves_its_sets_as_they_were(run):
    given_sets = Splits(examples(run[0]), examples(run[1]))
    first = hold_out(given_sets, run[2])
    again = hold_out(replace(given_sets, history=after(first, run[3])), run[2])
    assert (keys(again.train), again.val, again.test) == (keys(first.train), first.val, first.test)


def test_more_evaluation_prompts_come_from_those_not_yet_trained_on():
    data = Splits(examples(range(200)))
    first = hold_out(data, 5)
    more = hold_out(replace(data, history=after(first, 100)), 20)
    assert len(more.val) == len(more.test) == 20 and set(keys(first.test)) < set(keys(more.test))
    spent = hold_out(replace(data, history=after(first, 190)), 20)
    assert spent.test == first.test and "a set has 5, not 20" in spent.notices[-1]


def test_a_test_set_that_was_all_trained_on_is_refused():
    history = after(
        hold_out(Splits(examples(range(20)), val=examples([30]), test=examples([31])), 1), 20
    )
    with pytest.raises(InputError, match="already trained on every prompt"):
        hold_out(Splits(examples(range(40, 60)), test=examples(range(5)), history=history), 5)
