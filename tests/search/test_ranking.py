import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.judge.compare import Estimate
from autotune.judge.ranking import Contender, best_trial, edges, pareto_front
from autotune.search.confirmation import Candidate, beats, choose, interval
from autotune.store.study_records import Manifest, Range, Rerun
from tests.search.support import trial

RANGES = {
    "actor.lr": Range(low=1e-5, high=1e-3, log=True),
    "actor.epochs": Range(choices=[1, 2, 4]),
    "data.batch_size": Range(choices=[8, 16]),
}
MANIFEST = Manifest(name="study", trials=3, parameters=RANGES, kl_budget=0.2)
HACKED = {"healthy": False, "feasible": False}


def test_only_a_healthy_finished_trial_wins_and_by_validation_score():
    trials = [
        trial(0, 0.99, **HACKED),
        trial(1, 0.9, state="pruned"),
        trial(2, 0.5, test_score=0.8),
        trial(3, 0.6, test_score=0.4),
    ]
    assert best_trial(trials).number == 3
    assert best_trial(trials[:2]) is None


def test_a_tie_goes_to_the_trial_that_needed_no_help():
    assert best_trial([trial(0, 0.5, interventions=2), trial(1, 0.5)]).number == 1


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), unique=True))
def test_the_front_is_what_nothing_dominates(points):
    trials = [trial(n, score, kl=kl) for n, (score, kl) in enumerate(points)]
    expected = {p for p in points if sum(s >= p[0] and k <= p[1] for s, k in points) == 1}
    assert {(t.score, t.kl) for t in pareto_front(trials)} == expected


def test_a_winner_at_the_edge_of_a_range_is_noted():
    edge = trial(0, params={"actor.lr": 1.1e-5, "actor.epochs": 4, "data.batch_size": 8})
    assert edges(MANIFEST, edge) == {"actor.lr": "lower", "actor.epochs": "upper"}
    moved = edge.model_copy(update={"settled": {"actor.lr": 5e-6}})
    assert edges(MANIFEST, moved) == {"actor.epochs": "upper"}
    assert edges(MANIFEST, trial(0, params={"actor.lr": 3e-5, "actor.epochs": 2})) == {}


def test_the_interval_and_the_test_are_students():
    # The standard error is 0.1 / √3, and t is 4.303 at 97.5% and 2.920 at 95%.
    assert interval([0.4, 0.5, 0.6]) == pytest.approx((0.2516, 0.7484), abs=1e-4)
    assert beats([0.07, 0.17, 0.27], [0, 0, 0])
    assert not beats([0.06, 0.16, 0.26], [0, 0, 0])
    assert not beats([0.9, None, None], [0, 0, 0])


def candidate(number, scores, learned=None, **fields):
    failed = scores.count(None) / len(scores)
    rerun = Rerun(
        number=number, seeds=[], test_scores=scores, mean=None, interval=None, failure_rate=failed
    )
    estimate = Estimate.over_seeds([score and Estimate(score) for score in scores])
    return Candidate(trial(number, **fields), rerun, Contender(number, estimate, learned), scores)


@pytest.mark.parametrize(
    ("rival", "winner"),
    [
        (candidate(1, [0.7, 0.6, 0.8], baseline="yours"), 1),
        (candidate(1, [0.5, 0.52, 0.5], baseline="yours"), 0),
        (candidate(1, [0.7, 0.6, 0.8]), 0),
        (candidate(1, [0.72, 0.72, 0.7]), 1),
        (candidate(1, [0.7, 0.7, 0.8], interventions=5), 1),
        (candidate(1, [0.99, 0.99, None]), 0),
        (candidate(1, [0.7, 0.6, 0.8], baseline="conservative"), 0),
        (candidate(1, [0.7, 0.6, 0.8], learned=False, baseline="yours"), 0),
    ],
)
def test_reruns_favour_reliability_then_score_and_in_a_tie_yours(rival, winner):
    helped = candidate(0, [0.72, 0.72, 0.7], learned=True, interventions=3)
    assert choose([helped, rival])[0].trial.number == winner
