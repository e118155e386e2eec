"""Who a comparison says is ahead."""

import math
import statistics

import pytest

from autotune.report.html import write_comparison
from autotune.report.html.sides import sides_of
from autotune.report.html.standings import standings
from autotune.report.overview import read_overview
from autotune.store.run_records import Fingerprint, Inputs
from tests.report.folders import add_test, confirm, make_run, make_study


def answer(*folders):
    return standings(sides_of([read_overview(folder) for folder in folders]))


def test_pairing_shows_a_gap_that_the_scores_own_errors_would_hide(tmp_path):
    runs = make_run(tmp_path / "a", score=0.7), make_run(tmp_path / "b", score=0.75)
    first, second = (run.read_held_out("test").by_prompt["score"] for run in runs)
    error = statistics.stdev(b - a for a, b in zip(first, second, strict=True)) / math.sqrt(64)
    assert statistics.stdev(first) / math.sqrt(64) > 0.05 / 2
    said = answer(*runs)
    assert said.headline == "b is ahead, 0.050 above a: test score 0.740 against 0.690."
    assert f"is {error:.3f} on the same 64 test prompts" in dict(said.facts)["How sure"]
    assert answer(*reversed(runs)).headline == said.headline


def test_a_lead_in_doubt_over_any_side_is_no_win(tmp_path):
    scores = {"a": 0.5, "b": 0.75, "c": 0.752}
    said = answer(*(make_run(tmp_path / name, score=score) for name, score in scores.items()))
    assert said.headline.startswith("No clear winner. c is 0.002 above b")
    assert dict(said.facts)["Also"].startswith("c is ahead, 0.252 above a")


def test_fresh_seeds_that_disagree_outweigh_the_prompts(tmp_path):
    studies = [make_study(tmp_path / name, [{}]) for name in "ab"]
    confirm(studies[0], {0: 0.7}, winner=0)
    confirm(studies[1], {0: 0.75}, winner=0)
    assert answer(*studies).standing == "ranked"
    confirmation, scores = studies[1].read_confirmation(), [0.95, 0.55, 0.75]
    [rerun] = confirmation.reruns
    for seed, score in zip(rerun.seeds, scores, strict=True):
        add_test(studies[1].rerun(f"000-steps12-seed{seed}"), score)
    reruns = [rerun.model_copy(update={"test_scores": scores})]
    studies[1].write_confirmation(confirmation.model_copy(update={"reruns": reruns}))
    assert answer(*studies).standing == "tie"
    assert "between fresh seeds" in dict(answer(*studies).facts)["How sure"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"healthy": False}, "has no model to use (unhealthy)"),
        ({"status": "failed"}, "has no model to use (failed)"),
        ({"ended": False}, "has no model to use (unfinished)"),
        ({"outcome": "pruned", "test_score": None}, "has no test score, as it was pruned"),
        ({"config": {"reward": {"grader": "exact"}}}, "differs from a in reward.grader"),
        ({"config": {"rollout": {"temperature": 0.5}}}, "differs from a in rollout.temperature"),
    ],
)
def test_what_cannot_be_ranked_says_why(tmp_path, options, reason):
    said = answer(make_run(tmp_path / "a"), make_run(tmp_path / "b", score=0.95, **options))
    assert said.headline.startswith(f"They cannot be ranked: b {reason}")


def test_scores_without_the_same_prompts_are_not_paired(tmp_path):
    first, second = make_run(tmp_path / "a"), make_run(tmp_path / "b")
    add_test(second, 0.79, prompts=60)
    assert "b had other test prompts than a" in answer(first, second).headline
    (second.path / "held_out.jsonl").unlink()
    assert "b has no record of each test prompt's score" in answer(first, second).headline


@pytest.mark.parametrize(("test", "standing"), [(None, "not ranked"), ("test.jsonl", "ranked")])
def test_other_training_data_of_one_name_matters_if_the_test_came_from_it(tmp_path, test, standing):
    config = {"data": {"train": "train.jsonl", "test": test}}
    run = make_run(tmp_path / "run", score=0.5, config=config)
    study = make_study(tmp_path / "study", [{"config": config}])
    for folder, digest in ((run, "aaaa"), (study, "bbbb")):
        fingerprint = Fingerprint(digest=digest, name="train.jsonl", bytes=9)
        folder.write_inputs(Inputs(fingerprints={"data.train": fingerprint}))
    assert answer(run, study).standing == answer(run, study.run(0)).standing == standing
    assert answer(study, study.run(0)).standing == "tie"


def test_trials_from_either_side_of_a_mended_reward_are_not_ranked(tmp_path):
    study = make_study(tmp_path / "s", [{}, {"score": 0.5}])
    fingerprints = {"reward.function": Fingerprint(digest="aaaa", name="r.py", bytes=9)}
    study.write_inputs(Inputs(fingerprints=fingerprints, accepted=["The reward changed."]))
    assert "differs from 000 in reward.function" in answer(study.run(0), study.run(1)).headline


def test_studies_without_a_winner_or_a_trial_can_be_compared(tmp_path):
    failed = make_study(tmp_path / "a", [{"state": "failed"}])
    page = write_comparison([failed, make_study(tmp_path / "b", [], asked=2)], tmp_path / "r.html")
    assert "They cannot be ranked: a has no winner." in page.read_text()
