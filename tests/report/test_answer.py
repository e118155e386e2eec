import shlex

import pytest

from autotune.report.answer import answer_for
from autotune.report.overview import read_overview
from autotune.store.lock import locked
from autotune.store.run_records import Incident
from autotune.store.study_records import Comparison, Range
from autotune.verbs.exporting import export
from tests.report.folders import confirm, make_run, make_study
from trainer.interface import Sample

PRESETS = [{"baseline": "conservative", "score": 0.5}, {"baseline": "aggressive", "score": 0.6}]
HACKED = {"score": 0.99, "healthy": False, "problems": ["its text is repetitive"]}


def answer(folder, **options):
    return answer_for(read_overview(folder), **options)


def facts(folder):
    return dict(answer(folder).facts)


def commands(folder, **options):
    return [shlex.split(command.line) for command in answer(folder, **options).commands]


def test_the_winner_is_compared_in_test_score_and_called_unconfirmed(tmp_path):
    study = make_study(tmp_path, [*PRESETS, HACKED, {"score": 0.8}])
    said = answer(study)
    assert said.headline == "Use trial 3: test score 0.790, 0.390 above the starting model."
    assert said.standing == "unconfirmed"
    assert facts(study)["Against baselines"] == (
        "It is 0.300 above the conservative preset (0.490) "
        "and 0.200 above the aggressive preset (0.590)."
    )
    assert facts(study)["Trials"] == "3 healthy and 1 unhealthy; 48 steps in all."
    assert any("--confirm" in command for command in commands(study))


def test_a_confirmed_winner_is_reported_by_its_fresh_seeds(tmp_path):
    study = make_study(tmp_path, [*PRESETS, {"score": 0.9}, {"score": 0.8}])
    confirm(study, {0: 0.5, 1: 0.55, 2: 0.6, 3: 0.7}, winner=3)
    said = answer(study)
    assert (said.standing, said.headline[:29]) == ("confirmed", "Use trial 3: test score 0.700")
    assert "95% interval 0.675 to 0.725" in facts(study)["How sure"]
    assert "0.150 above the aggressive preset (0.550)" in facts(study)["Against baselines"]
    assert not any("--confirm" in command for command in commands(study))


def test_a_tie_is_called_a_tie(tmp_path):
    study = make_study(tmp_path, [*PRESETS, {"score": 0.62}])
    confirm(study, {1: 0.6, 2: 0.61}, winner=2, tied_with=[1])
    assert answer(study).standing == "tie"
    assert "tie with trial 1 (aggressive)" in facts(study)["How sure"]


def test_a_baseline_that_scores_higher_but_fails_is_shown_as_it_is(tmp_path):
    study = make_study(tmp_path, [PRESETS[1], {}])
    confirm(study, {0: 0.9, 1: 0.8}, winner=1)
    confirmation = study.read_confirmation()
    confirmation.reruns[0] = confirmation.reruns[0].model_copy(update={"failure_rate": 1 / 3})
    study.write_confirmation(confirmation)
    assert facts(study)["Against baselines"] == (
        "It is 0.100 below the aggressive preset (0.900, 1 of 3 seeds failed)."
    )


def test_a_trainer_without_a_test_is_compared_by_its_own_score(tmp_path):
    untested = {"test_score": None, "initial_test_score": None}
    study = make_study(tmp_path, [{"baseline": "yours", "score": 0.7, **untested}, untested])
    assert answer(study).headline == "Use trial 1: validation score 0.800."
    assert facts(study)["Against baselines"] == "It is 0.100 above your own settings (0.700)."
    assert answer(study).bars == []


def test_two_objectives_name_the_front(tmp_path):
    study = make_study(tmp_path, [{"score": 0.6}, {"score": 0.5, "kl": 1}, {}], pareto=True)
    assert facts(study)["Pareto front"].endswith(
        "trial 0 (0.600 at KL 0.100) and trial 2 (0.800 at KL 0.200)."
    )


def test_keep_yours(tmp_path):
    study = make_study(tmp_path, [{"baseline": "yours", "score": 0.8}, {"score": 0.7}])
    assert answer(study).headline.startswith("Keep yours")


def test_a_gain_inside_the_noise_is_flagged(tmp_path):
    assert "may be noise" in facts(make_study(tmp_path / "a", [{"score": 0.43}]))["How sure"]
    assert "may be noise" not in facts(make_study(tmp_path / "b", [{"score": 0.6}]))["How sure"]


@pytest.mark.parametrize(
    ("trial", "manifest", "expected"),
    [
        (HACKED, {}, "actor.lr"),
        ({"state": "failed"}, {}, "out of memory"),
        ({"within": False}, {"kl_budget": 0.01}, "kl_budget"),
    ],
)
def test_without_a_winner_it_says_what_to_change(tmp_path, trial, manifest, expected):
    study = make_study(tmp_path, [trial, trial], **manifest)
    assert answer(study).standing == "no winner"
    assert expected in facts(study)["What to change"]
    assert not any("export" in command for command in commands(study))


def test_settled_values_stand_beside_sampled_ones(tmp_path):
    study = make_study(tmp_path, [{"rollback": True}])
    assert answer(study).settings[0] == ("actor.lr", "3e-5", "1e-5")
    assert "untested" in facts(study)["Settled values"]
    assert facts(study)["Watchdog"].startswith("It rolled back once (collapse)")


def test_a_winner_at_the_edge_of_a_range(tmp_path):
    study = make_study(tmp_path, [{"params": {"actor.lr": 9.9e-4}}])
    assert "actor.lr" in facts(study)["Edge of range"]
    assert "kl.coef" not in facts(study)["Edge of range"]


def test_a_winner_no_better_than_the_start_is_not_recommended(tmp_path):
    study = make_study(tmp_path, [{"score": 0.42, "test_score": 0.39}])
    assert answer(study).headline == (
        "No gain was found. The best is trial 0: test score 0.390, 0.010 below the starting model."
    )
    assert answer(study).standing == "no gain"


@pytest.mark.parametrize(
    ("fresh", "standing"),
    [
        ({"failure_rate": 2 / 3}, "unreliable"),
        ({"without_gain": 2}, "unclear"),
        ({"mean": 0.39}, "no gain"),
        ({"without_gain": 1}, "confirmed"),
    ],
)
def test_fresh_seeds_that_do_not_bear_the_winner_out_confirm_nothing(tmp_path, fresh, standing):
    study = make_study(tmp_path, [{"config": {"task": "arithmetic"}}])
    confirm(study, {0: 0.41}, winner=0)
    confirmation = study.read_confirmation()
    confirmation.reruns[0] = confirmation.reruns[0].model_copy(update=fresh)
    study.write_confirmation(confirmation)
    said, sound = answer(study), standing == "confirmed"
    assert (said.standing, said.tone) == (standing, "good" if sound else "caution")
    assert said.headline.startswith("Use") == ("Confirmed" in facts(study)["How sure"]) == sound
    assert (f"warning: {said.headline}" in export(tmp_path, "autotune", None)[1]) != sound


@pytest.mark.parametrize(
    ("key", "manifest", "comparable"),
    [
        ("reward.weights.function", {}, False),
        ("reward.weights.function", {"objective": "monitor"}, True),
        ("data.train", {"objective": "monitor"}, False),
        ("rollout.temperature", {}, False),
        ("rollout.temperature", {"space": {"eval.greedy": True}}, True),
        ("data.train", {"space": {"data.val.math": "math.csv"}}, True),
    ],
)
def test_scores_on_different_scales_name_no_winner(tmp_path, key, manifest, comparable):
    study = make_study(tmp_path, [{}], parameters={key: Range(choices=[1, 2])}, **manifest)
    assert answer(study).headline.startswith("Use" if comparable else "The trials cannot be")


def test_a_winner_whose_kl_nobody_measured_is_not_passed_as_within_budget(tmp_path):
    study = make_study(tmp_path, [{"kl": None}], kl_budget=0.1)
    assert answer(study).headline.startswith("The KL budget could not be checked")


def test_another_objective_is_what_the_answer_compares(tmp_path):
    trials = [{"baseline": "yours", "score": 0.9}, {"score": 0.7}]
    study = make_study(tmp_path, trials, objective="monitor", pareto=True)
    for trial, monitor in zip(study.read_trials(), (0.2, 0.6), strict=True):
        study.write_trial(trial.model_copy(update={"objective": monitor}))
    assert answer(study).headline.startswith("Use trial 1: monitor 0.600; test score 0.690")
    said = facts(study)
    assert said["Against baselines"] == "In monitor, it is 0.400 above your own settings (0.200)."
    assert said["Pareto front"].endswith("monitor and a lower KL than trial 1 (0.600 at KL 0.150).")


@pytest.mark.parametrize("kind", ["run", "study"])
def test_the_starting_model_is_no_success(tmp_path, kind):
    start = {"returned_step": 0, "score": 0.4, "test_score": 0.4}
    folder = make_run(tmp_path, **start) if kind == "run" else make_study(tmp_path, [start])
    assert "only the starting model" in answer(folder).headline
    assert answer(folder).tone != "good"
    assert "actor.lr" in facts(folder)["What to change"]


def test_an_unhealthy_run_is_refused_whatever_its_score(tmp_path):
    run = make_run(tmp_path, config={"watchdog": {"mode": "off"}}, **HACKED)
    assert answer(run).headline.startswith("Do not use")
    assert facts(run)["Watchdog"] == "It was off."
    assert "watchdog.mode=auto" in facts(run)["What to change"]


def test_an_observing_watchdog_takes_no_credit(tmp_path):
    run = make_run(tmp_path)
    run.append_incident(Incident(step=3, rule="guard", action="note", would="undo", message="."))
    assert facts(run)["Watchdog"] == "It only observed; it would have undone 1 step (guard)."


def test_running_and_interrupted_are_told_apart(tmp_path):
    study = make_study(tmp_path, [{}, {"state": "running"}], asked=4)
    with locked(tmp_path):
        assert answer(study).standing == "running"
        assert answer(study).headline.startswith("Best so far")
    assert answer(study).standing == "interrupted"
    assert commands(study)[0] == ["autotune", "sweep", "space.yaml", "--study", str(tmp_path)]


@pytest.mark.parametrize("name", ["two words", "it's; $(here)", "-dash"])
def test_commands_can_be_pasted(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    [_, _, path] = commands(make_study(tmp_path / name, [{}]))[0]
    assert (tmp_path / path).samefile(tmp_path / name)
    assert not path.startswith("-")


def test_shared_commands_hold_no_path_of_this_machine(tmp_path):
    assert commands(make_study(tmp_path / "s", [{}]), shared=True)[0][-1] == "s"


COSTLY = {
    "learned": True,
    "forgetting": 1.5,
    "unscored": 0.25,
    "advice": ["The reward could not score 25% of the responses."],
    "sample": Sample("2+2=", "four\n<b>", 1.0),
    "initial_sample": Sample("2+2=", "five", 0.0),
    "named": {"val_reward/format": 0.9, "score/math": 0.5, "error/score/math": 0.1},
    "initial_named": {"val_reward/format": 0.2},
}
TOO_SLOW = {"learned": False, "why_not_learned": "rate_too_low", "advice": ["Raise actor.lr."]}


def one(kind, path, result):
    return make_run(path, **result) if kind == "run" else make_study(path, [result])


@pytest.mark.parametrize("kind", ["run", "study"])
def test_the_cost_stands_beside_the_gain(tmp_path, kind):
    said = facts(one(kind, tmp_path, COSTLY))
    assert all(part in said["Cost"] for part in ("KL of 0.200", "1.50 times", "25% of its"))
    assert "“four <b>”; the starting model wrote “five”" in said["Sample"]
    assert said["Caveats"] == COSTLY["advice"][0]
    assert (said["Reward parts"], said["Validation sets"]) == (
        "format 0.900 (from 0.200).",
        "math 0.500.",
    )


@pytest.mark.parametrize("kind", ["run", "study"])
@pytest.mark.parametrize(
    ("result", "standing"),
    [
        (TOO_SLOW, "no gain"),
        (TOO_SLOW | {"learned": None, "why_not_learned": "too_few_prompts"}, "unclear"),
    ],
)
def test_a_healthy_model_that_learned_nothing_is_no_success(tmp_path, kind, result, standing):
    folder = one(kind, tmp_path, result)
    said = answer(folder)
    assert (said.standing, said.tone) == (standing, "caution")
    assert "healthy" not in said.headline and not said.headline.startswith("Use")
    assert facts(folder)["What to change"] == "Raise actor.lr."


def test_an_unclear_winner_does_not_hide_a_trial_that_clearly_learned(tmp_path):
    unclear = {"score": 0.8, "learned": None, "why_not_learned": "too_few_prompts"}
    study = make_study(tmp_path, [unclear, {"score": 0.7, "learned": True}])
    assert answer(study).headline.startswith("The winner shows no clear gain, though trial 1 does.")


def test_a_failing_reward_is_not_blamed_on_the_learning_rate(tmp_path):
    failing = {"problem_rules": ["invalid_reward"], "why_not_learned": "unscored"}
    run = make_run(tmp_path, **HACKED, **failing, advice=["Mend the reward."])
    assert "actor.lr" not in " ".join(facts(run).values())


def test_beating_a_preset_that_could_not_learn_is_no_boast(tmp_path):
    study = make_study(tmp_path, [PRESETS[0] | TOO_SLOW, {"score": 0.8}])
    assert facts(study)["Against baselines"] == (
        "The contest with the conservative preset was not fair: "
        "its learning rate was too low to learn."
    )


def test_a_winner_below_the_top_score_says_why(tmp_path):
    study = make_study(tmp_path, [{"score": 0.82, "kl": 0.9}, {"score": 0.8}])
    close = {"error": 0.04, "paired": True, "kl": 0.2, "rival_kl": 0.9, "decided_by": "drift"}
    comparison = Comparison(rival=0, score=0.8, rival_score=0.82, **close)
    study.write_trial(study.read_trials()[1].model_copy(update={"comparison": comparison}))
    assert answer(study).headline.startswith("Use trial 1")
    assert "within noise" in facts(study)["Why this one"]
    assert "KL of 0.900, against 0.200" in facts(study)["Why this one"]
