import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.search.population import mutate
from autotune.search.proposals import Proposer
from autotune.store.ranges import Range
from tests.search.support import space_of, trial
from trainer.errors import InputError

WIDE = {
    "actor.lr": {"low": 1e-6, "high": 1e-1, "log": True},
    "kl.coef": {"low": 1e-4, "high": 1, "log": True},
}
BLIND_MISS = 1.3
"""Decades by which a blind draw from WIDE misses a rate of 1e-4, on average."""
PARAMETERS = st.sampled_from(
    [
        Range(low=3e-6, high=1e-3, log=True),
        Range(low=-1.0, high=1.0),
        Range(low=0.99991, high=0.99999),
        Range(low=0.1, high=0.75, step=0.1),
        Range(low=1, high=4, integer=True),
        Range(low=8, high=30, integer=True, step=8),
        Range(low=1, high=1000, log=True, integer=True),
        Range(choices=[32, 8, 16]),
        Range(choices=[[-1, 1], None, "k3"]),
    ]
)


def closeness(params, best_rate=1e-4):
    return -abs(math.log10(params["actor.lr"] / best_rate))


def search(space, count, outcome, earlier=()):
    trials = []
    for number in range(count):
        # A new one each time, as after a restart.
        params = Proposer(space, earlier).propose(trials, count)
        trials.append(trial(number, params=params, **outcome(params)))
    return trials


@given(PARAMETERS, st.floats(-0.5, 1.5), st.randoms(use_true_random=False))
def test_values_and_their_mutations_stay_inside_the_range(parameter, place, draw):
    value = parameter.at(place)
    assert parameter.at(parameter.place(value)) == value
    assert parameter.place(mutate(parameter, value, draw)) is not None
    if not parameter.choices:
        assert isinstance(value, int) == parameter.integer


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc"])
def test_proposals_follow_the_seed_and_do_not_repeat_after_a_restart(tmp_path, sampler):
    def rates(seed):
        space = space_of(tmp_path, WIDE, {"seed": seed}, sampler=sampler)
        return [t.params["actor.lr"] for t in search(space, 8, lambda p: {"score": closeness(p)})]

    assert len(set(rates(0))) == 8
    assert rates(0) == rates(0) != rates(1)


@pytest.mark.parametrize(("sampler", "count"), [("auto", 8), ("tpe", 30)])
def test_the_default_sampler_learns_within_eight_trials_and_tpe_with_more(tmp_path, sampler, count):
    late = []
    for seed in range(2):
        space = space_of(tmp_path, WIDE, {"seed": seed}, sampler=sampler)
        trials = search(space, count, lambda p: {"score": closeness(p)})
        late += [t.score for t in trials[count * 2 // 3 :]]
    assert -statistics.fmean(late) < 0.75 * BLIND_MISS


@pytest.mark.parametrize(("sampler", "count"), [("gp", 10), ("tpe", 40)])
@pytest.mark.parametrize("broken", [{"healthy": False}, {"kl": 2.0}])
def test_high_scores_that_break_a_constraint_do_not_attract(tmp_path, broken, sampler, count):
    def outcome(params):
        score = math.log10(params["actor.lr"])
        return {"score": score} | ({"feasible": False} | broken if score > -4 else {"kl": 0.1})

    trials = search(space_of(tmp_path, WIDE, kl_budget=0.5, sampler=sampler), count, outcome)
    # They settle at the boundary of -4, not at the top score of -1.
    assert statistics.median(t.score for t in trials[count // 2 :]) == pytest.approx(-4, abs=0.5)


def test_combinations_that_cannot_run_are_never_proposed(tmp_path):
    sizes = {"data.batch_size": [2, 4, 32], "actor.mini_batch_size": [4, 16, 32]}
    trials = search(
        space_of(tmp_path, WIDE | sizes, sampler="tpe"), 15, lambda p: {"score": closeness(p)}
    )
    assert all(t.params["actor.mini_batch_size"] <= t.params["data.batch_size"] for t in trials)


def test_a_small_space_is_covered_before_anything_repeats(tmp_path):
    space = space_of(tmp_path, {"actor.lr": [1e-5, 1e-4, 1e-3], "actor.epochs": [1, 2]})
    trials = search(space, 7, lambda p: {"score": closeness(p)})
    assert len({str(t.params) for t in trials[:6]}) == 6


def test_a_grid_gives_each_point_that_can_run_once(tmp_path):
    sizes = {"data.batch_size": [4, 8], "actor.mini_batch_size": {"low": 4, "high": 8, "step": 4}}
    space = space_of(tmp_path, sizes, sampler="grid")
    trials = search(space, 3, lambda p: {})
    assert sorted(tuple(t.params.values()) for t in trials) == [(4, 4), (8, 4), (8, 8)]
    assert Proposer(space).propose(trials, 4) is None
    with pytest.raises(InputError, match=r"needs a `step` or a list of values for actor\.lr"):
        Proposer(space_of(tmp_path, WIDE, sampler="grid")).propose([], 4)


def test_an_earlier_study_guides_a_new_one_whose_scores_have_another_scale(tmp_path):
    small = space_of(tmp_path, {"actor.lr": WIDE["actor.lr"]}, sampler="qmc")
    earlier = search(small, 16, lambda p: {"score": 100 + closeness(p)})
    trials = search(space_of(tmp_path, WIDE), 5, lambda p: {"score": closeness(p)}, earlier)
    assert trials[0].params["actor.lr"] == max(earlier, key=lambda t: t.score).params["actor.lr"]
    assert -statistics.fmean(t.score for t in trials[1:]) < 0.75 * BLIND_MISS


def test_baselines_are_kept_from_the_sampler(tmp_path):
    space = space_of(tmp_path, WIDE)
    trials = search(space, 5, lambda p: {"score": closeness(p)})
    preset = trial(9, 99.0, params={"actor.lr": 0.05, "kl.coef": 0.5}, baseline="aggressive")
    assert Proposer(space).propose([preset, *trials], 8) == Proposer(space).propose(trials, 8)
