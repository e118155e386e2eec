import shlex

import pytest

from autotune.report.answer import answer_for
from autotune.report.overview import read_overview
from autotune.store.lock import locked
from autotune.store.run_records import Incident, Shift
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
    assert said.headline == "Use trial 3: test score 0.790, up from 0.400."
    assert said.standing == "unconfirmed"
    assert facts(study)["Baselines"] == (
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
    assert "0.150 above the aggressive preset (0.550)" in facts(study)["Baselines"]
    assert not any("--confirm" in command for command in commands(study))


def test_a_tie_is_called_a_tie(tmp_path):
    study = make_study(tmp_path, [*PRESETS, {"score": 0.62}])
    confirm(study, {1: 0.6, 2: 0.61}, winner=2, tied_with=[1])
    assert answer(study).standing == "tie"
    assert "ties with the aggressive preset" in facts(study)["How sure"]


def test_a_baseline_that_scores_higher_but_fails_is_shown_as_it_is(tmp_path):
    study = make_study(tmp_path, [PRESETS[1], {}])
    confirm(study, {0: 0.9, 1: 0.8}, winner=1)
    confirmation = study.read_confirmation()
    confirmation.reruns[0] = confirmation.reruns[0].model_copy(update={"failure_rate": 1 / 3})
    study.write_confirmation(confirmation)
    assert facts(study)["Baselines"] == (
        "It is 0.100 below the aggressive preset (0.900, 1 of 3 seeds failed)."
    )


def test_a_trainer_without_a_test_is_compared_by_its_own_score(tmp_path):
    untested = {"test_score": None, "initial_test_score": None}
    study = make_study(tmp_path, [{"baseline": "yours", "score": 0.7, **untested}, untested])
    assert answer(study).headline == "Use trial 1: validation score 0.800, up from 0.400."
    assert facts(study)["Baselines"] == "It is 0.100 above your own settings (0.700)."
    assert answer(study).bars == []


def test_two_objectives_name_the_front(tmp_path):
    study = make_study(tmp_path, [{"score": 0.6}, {"score": 0.5, "kl": 1}, {}], pareto=True)
    assert facts(study)["Pareto front"].endswith(
        "trial 0 (0.600 at KL 0.100) and trial 2 (0.800 at KL 0.200)."
    )


def test_keep_yours(tmp_path):
    study = make_study(tmp_path, [{"baseline": "yours", "score": 0.8}, {"score": 0.7}])
    assert answer(study).headline.startswith("Keep yours")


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
    assert expected in facts(study)["Advice"]
    assert not any("export" in command for command in commands(study))


def test_a_winner_at_the_edge_of_a_range(tmp_path):
    study = make_study(tmp_path, [{"params": {"actor.lr": 9.9e-4}}])
    assert "actor.lr" in facts(study)["Edge of range"]
    assert "kl.coef" not in facts(study)["Edge of range"]


def test_a_winner_no_better_than_the_start_is_not_recommended(tmp_path):
    study = make_study(tmp_path, [{"score": 0.42, "test_score": 0.39}])
    assert answer(study).headline == (
        "No gain was found. The best is trial 0: test score 0.390, down from 0.400."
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
    assert said["Baselines"] == "In monitor, it is 0.400 above your own settings (0.200)."
    assert said["Pareto front"].endswith("monitor and a lower KL than trial 1 (0.600 at KL 0.150).")


@pytest.mark.parametrize("kind", ["run", "study"])
def test_the_starting_model_is_no_success(tmp_path, kind):
    start = {"returned_step": 0, "score": 0.4, "test_score": 0.4}
    folder = make_run(tmp_path, **start) if kind == "run" else make_study(tmp_path, [start])
    assert "only the starting model" in answer(folder).headline
    assert answer(folder).tone != "good"


def test_an_unhealthy_run_is_refused_whatever_its_score(tmp_path):
    run = make_run(tmp_path, config={"watchdog": {"mode": "off"}}, **HACKED)
    assert answer(run).headline.startswith("Do not use")
    assert facts(run)["Watchdog"] == "It was off."
    assert facts(run)["Not healthy"] == "its text is repetitive."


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
    assert all(part in said["Cost"] for part in ("12 steps in 7 s", "0.200 nats", "1.5 times"))
    assert "“four <b>”; the starting model wrote “five”" in said["Sample"]
    assert said["Advice"] == COSTLY["advice"][0]
    assert said["Validation"] == (
        "Score 0.800, up from 0.400; set math 0.500; reward part format 0.900, up from 0.200."
    )


@pytest.mark.parametrize("kind", ["run", "study"])
@pytest.mark.parametrize(
    ("config", "drawn"),
    [
        ({"rollout": {"temperature": 0.7}}, "sampled at temperature 0.7. Greedy decoding may"),
        ({"eval": {"greedy": True}}, "with greedy decoding."),
    ],
)
def test_a_score_says_what_it_is_and_how_it_was_drawn(tmp_path, kind, config, drawn):
    said = facts(one(kind, tmp_path, {"config": config}))["Score"]
    assert said.startswith(f"The mean reward on 64 test prompts (standard error 0.020), {drawn}")


def test_a_training_reward_that_stands_in_for_a_score_says_so_and_which_way_it_went(tmp_path):
    logged = {"test_score": None, "initial_test_score": None, "validated": False}
    run = make_run(tmp_path, initial_score=1.5, why_not_learned="too_few_prompts", **logged)
    assert answer(run).headline.endswith("training reward 0.800, down from 1.500.")
    assert "no validation was logged" in facts(run)["Score"]


@pytest.mark.parametrize("kind", ["run", "study"])
def test_a_prompt_that_was_fixed_stands_beside_one_that_broke(tmp_path, kind):
    wrong, right = COSTLY["initial_sample"], Sample("2+2=", "4", 1.0)
    fixed, broke = (
        Shift(prompts=9, before=wrong, after=right),
        Shift(prompts=1, before=right, after=wrong),
    )
    said = facts(one(kind, tmp_path / "a", COSTLY | {"fixed": fixed, "broke": broke}))
    assert said["Fixed"] == (
        "9 validation prompts score higher. "
        "To “2+2=” it wrote “five” (reward 0), and now “4” (reward 1)."
    )
    assert said["Broke"].startswith("1 validation prompt scores lower.") and "Sample" not in said
    assert facts(one(kind, tmp_path / "b", {"fixed": fixed}))["Broke"] == "None scores lower."


@pytest.mark.parametrize("kind", ["run", "study"])
def test_settings_are_those_that_were_in_force(tmp_path, kind):
    said = facts(one(kind, tmp_path, {"rollback": True, "settled": {"actor.lr": 2e-6}}))
    assert said["Settings"].startswith("actor.lr=3e-5 (in force 1e-5 to 3e-5)")
    assert said["Watchdog"] == "It rolled back once (collapse)."


@pytest.mark.parametrize("kind", ["run", "study"])
@pytest.mark.parametrize(
    ("result", "standing", "words"),
    [
        ({"one_answer": True, "learned": True}, "one answer", "only the commonest answer"),
        ({"learned": False, "why_not_learned": "worse"}, "worse", "made the model worse"),
        ({"why_not_learned": "unscored"}, "unmeasured", "could not be measured"),
    ],
)
def test_a_run_and_a_winner_are_judged_alike_and_an_export_warns(
    tmp_path, kind, result, standing, words
):
    said = answer(one(kind, tmp_path, result | {"config": {"task": "arithmetic"}}))
    assert said.standing == standing and words in said.headline and said.tone != "good"
    assert f"warning: {said.headline}" in export(tmp_path, "autotune", None)[1]


@pytest.mark.parametrize(("kl", "shown"), [(-1.9e-6, "0.000"), (2e-4, "2.0e-4"), (-0.5, "-0.500")])
def test_a_kl_that_only_noise_made_negative_is_zero(tmp_path, kl, shown):
    assert f"is {shown} nats" in facts(make_run(tmp_path, kl=kl))["Cost"]


def test_a_ruined_models_figures_stay_short(tmp_path):
    said = facts(make_run(tmp_path, forgetting=522245103660187.88, **HACKED))
    assert "5.22e14 times" in said["Cost"] and "Score" not in said


def test_a_winner_whose_result_is_damaged_is_told_from_its_record(tmp_path):
    study = make_study(tmp_path, [{}])
    (study.run(0).path / "result.json").write_text("{")
    assert answer(study).headline == "Use trial 0: test score 0.790, up from 0.400."
    assert "trials/000/result.json" in facts(study)["Damaged files"]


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
    assert facts(folder)["Advice"] == "Raise actor.lr."


def test_an_unclear_winner_does_not_hide_a_trial_that_clearly_learned(tmp_path):
    unclear = {"score": 0.8, "learned": None, "why_not_learned": "too_few_prompts"}
    study = make_study(tmp_path, [unclear, {"score": 0.7, "learned": True}])
    assert answer(study).headline.startswith("The winner shows no clear gain, though trial 1 does.")


def test_beating_a_preset_that_could_not_learn_is_no_boast(tmp_path):
    study = make_study(tmp_path, [PRESETS[0] | TOO_SLOW, {"score": 0.8}])
    assert facts(study)["Baselines"].endswith("preset (0.490, its learning rate was too low).")
    study = make_study(tmp_path / "short", [PRESETS[0] | {"steps": 4}, {"score": 0.8}])
    assert facts(study)["Baselines"].endswith("preset (0.490, in only 4 steps).")


def test_a_winner_below_the_top_score_says_why(tmp_path):
    study = make_study(tmp_path, [{"score": 0.82}, {"score": 0.8, "baseline": "yours"}])
    close = {"error": 0.04, "paired": True, "decided_by": "noise"}
    comparison = Comparison(rival=0, score=0.8, rival_score=0.82, **close)
    study.write_trial(study.read_trials()[1].model_copy(update={"comparison": comparison}))
    assert answer(study).headline.startswith("Keep yours, as the search added nothing")
    assert "trial 0's 0.820. The gap is within noise" in facts(study)["Why this one"]
