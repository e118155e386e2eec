"""Which trial wins where scores are close, and what the winner is measured against."""

import random
from statistics import fmean

import pytest

from autotune.judge import ranking
from autotune.search.study import Study
from autotune.store.ownership import write_folder
from autotune.store.run_records import HeldOut, RunResult
from autotune.store.study_folder import StudyFolder
from tests.search.support import RATES, plan_of

HARDNESS = [random.Random(prompt).random() for prompt in range(64)]


@pytest.fixture
def study(tmp_path):
    return Study(StudyFolder(tmp_path / "study"), plan_of(tmp_path, keep_models=1))


def finish(study, gain, kl, noise=0.2, figures=None, baseline=None, **result):
    """A trial that scores `gain` more than each prompt's own level, give or take `noise`."""
    number = study.begin({"actor.lr": 1e-4}, baseline).number
    luck = [random.Random(f"{number}/{prompt}").gauss(0, noise) for prompt in range(64)]
    rewards = [own + gain + one - fmean(luck) for own, one in zip(HARDNESS, luck, strict=True)]
    run, score = study.folder.run(number), fmean(rewards)
    write_folder(run.model_path, lambda folder: (folder / "config.json").touch())
    figures = {"score": score, "error/score": 0.05, **(figures or {})}
    held_out = HeldOut(step=8, moment="returned", figures=figures, by_prompt={"score": rewards})
    run.append_held_out(held_out)
    run.write_result(RunResult(status="completed", healthy=True, score=score, kl=kl, **result))
    return study.settle(number)


def test_within_noise_the_highest_score_wins_whatever_its_drift(study):
    for gain, kl in [(0.35, 0.69), (0.32, 0.41), (0.1, 0.13)]:
        finish(study, gain, kl)
    _, calm, _ = trials = study.folder.read_trials()
    assert ranking.ranked(trials) == trials
    assert (calm.comparison.rival, calm.comparison.paired) == (0, True)
    assert calm.comparison.error == pytest.approx(0.2 * 2**0.5 / 8, rel=0.2)
    assert [t.comparison.decided_by for t in trials] == ["noise", "noise", "score"]


def test_pairing_tells_apart_what_the_scores_own_errors_cannot(study):
    finish(study, 0.32, 0.41, noise=0.02, baseline="yours")
    finish(study, 0.35, 0.69, noise=0.02)
    assert ranking.best_trial(study.trials).number == 1


def test_yours_wins_until_it_is_clearly_beaten_and_the_winner_always_has_its_model(study):
    winners = []
    for number, gain in enumerate([0.3, 0.31, 0.33, 0.45, 0.44]):
        finish(study, gain, 0.5, baseline=None if number else "yours")
        winners.append(ranking.best_trial(study.trials).number)
        assert study.folder.run(winners[-1]).model_path.exists()
    assert winners == [0, 0, 0, 3, 3] and not study.folder.run(2).model_path.exists()


def test_yours_does_not_win_a_tie_if_it_alone_learned_nothing(study):
    finish(study, 0.04, 0.3)
    finish(study, 0.0, 0.0, baseline="yours")
    for record, learned in zip(study.trials, (True, False), strict=True):
        study.folder.write_trial(record.model_copy(update={"learned": learned}))
    trials = Study(study.folder, study.plan).trials
    assert ranking.best_trial(trials).number == 0
    assert trials[1].comparison.decided_by == "learned"


def test_a_released_study_keeps_the_winner_that_drifted_least(study):
    for gain, kl in [(0.35, 0.69), (0.32, 0.41)]:
        finish(study, gain, kl)
    for one in study.trials:
        comparison = one.comparison.model_copy(update={"decided_by": "drift"})
        study.folder.write_trial(one.model_copy(update={"comparison": comparison}))
    assert ranking.best_trial(study.folder.read_trials()).number == 1


def test_an_objective_ranks_in_place_of_the_score(tmp_path):
    (tmp_path / "gold.py").write_text("def score(**_):\n    return 1.0\n")
    plan = plan_of(tmp_path, base={"reward.monitor": "gold.py:score"}, objective="monitor")
    study = Study(StudyFolder(tmp_path / "study"), plan)
    hacked = finish(study, 0.4, 0.1, figures={"monitor": 0.2, "error/monitor": 0.01})
    sound = finish(study, 0.1, 0.2, figures={"monitor": 0.6, "error/monitor": 0.01})
    unmeasured = finish(study, 0.5, 0.1)
    assert (hacked.objective, sound.objective) == (0.2, 0.6) and hacked.score > sound.score
    assert ranking.best_trial(study.trials) == sound and not unmeasured.feasible


def test_presets_get_auto_or_the_middle_of_a_swept_rate_that_nothing_sets(tmp_path):
    def rates(base):
        plan = plan_of(tmp_path, RATES, base, baselines=["conservative", "aggressive"])
        return {name: config.actor.lr for name, config in plan.baselines.items() if name != "yours"}

    bare = {"task": None, "command": ["train", "{actor.lr}"]}
    assert rates(bare) == {"conservative": 0.0001732, "aggressive": 0.0001732}
    assert set(rates(bare | {"actor.lr": 1e-6}).values()) == {1e-6}
    assert set(rates({}).values()) == {1e-3}  # the task's
    own = {"task": None, "model.path": "a/model", "data.train": "a/set", "reward.grader": "exact"}
    assert set(rates(own).values()) == {"auto"}
    assert set(rates(own | {"watchdog.mode": "observe"}).values()) == {0.0001732}
