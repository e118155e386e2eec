"""Whole sweeps of real runs, in this process. Ray only carries these jobs elsewhere."""

import errno
import json
import os
import random
import shutil

import pytest

from autotune.config.changes import parse_changes
from autotune.config.loading import load_run_config
from autotune.config.search_space import load_search_space
from autotune.judge.ranking import best_trial, ranked
from autotune.search import api, pb2, population
from autotune.search.dispatcher import Dispatcher
from autotune.search.jobs import Execution, Job, Order, Progress
from autotune.search.placement import Placement
from autotune.search.plan import make_plan
from autotune.search.study import Study
from autotune.search.sweep import Sweep
from autotune.store import files
from autotune.store.ranges import Range
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Stretch
from benchmarks.search.in_process import ONE_AT_A_TIME, run, sweep
from tests.search.processes import assert_whole, finished, optuna_study
from tests.search.support import RATES, plan_of, write_space
from trainer.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return StudyFolder(tmp_path / "study")


def story(trials):
    return [(t.params, t.changes, t.state, t.steps, t.score) for t in trials]


def sweep_with_crashes(plan, folder, every):
    """Start afresh after every few reports, as after a kill, but without losing a step."""
    while True:
        dispatcher = Dispatcher(study := Study(folder, plan), ONE_AT_A_TIME)
        reports = 0
        while reports < every and (job := dispatcher.next_job()):
            execution, order = Execution(job), None
            while not dispatcher.idle:
                progress = execution.advance(order)
                reports += bool(progress.validated)
                order = dispatcher.report(job, progress) or (
                    Order("pause") if reports >= every else None
                )
        if reports < every:
            return study


def repeat(path, tmp_path):
    again = RunFolder(tmp_path / "again")
    run(Job(load_run_config(path), again))
    return again.read_result()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    home = tmp_path_factory.mktemp("plain")
    return sweep(plan_of(home, trials=6, keep_models=2), StudyFolder(home / "study"))


@pytest.fixture
def copy(plain, folder):
    """The finished study, moved."""
    shutil.copytree(plain.folder.path, folder.path)
    return folder


def test_weak_trials_are_pruned_and_only_the_best_models_kept(plain):
    trials = assert_whole(plain.folder.path, 6)
    pruned = [trial for trial in trials if trial.state == "pruned"]
    assert pruned and all(t.steps in (2, 4) and "cut-off" in t.reason for t in pruned)
    kept = [t for t in trials if plain.folder.run(t.number).model_path.exists()]
    assert ranked(kept)[0] == ranked(trials)[0] and len(kept) <= 2
    for trial in pruned:
        then = trial.comparison
        assert then.paired and then.rival_score - then.score > 1.645 * then.error > 0


def test_best_yaml_repeats_the_winner(plain, tmp_path):
    assert (
        repeat(plain.folder.best_path, tmp_path).test_score == best_trial(plain.trials).test_score
    )


def test_restarts_change_nothing_not_even_the_cutoffs(plain, tmp_path, folder):
    resumed = sweep_with_crashes(plan_of(tmp_path, trials=6), folder, every=3)
    assert story(resumed.trials) == story(plain.trials)


def test_more_trials_extend_a_moved_study(plain, copy, tmp_path):
    before = finished(copy.path)
    sweep(plan_of(tmp_path, trials=7), copy)
    assert story(assert_whole(copy.path, 7)[:6]) == story(plain.trials)
    assert before.items() <= finished(copy.path).items()
    texts = [path.read_text() for path in copy.path.rglob("*") if path.suffix in (".json", ".yaml")]
    assert not any(str(plain.folder.path.parent) in text for text in texts)


def test_a_changed_space_is_refused_with_the_difference(copy, tmp_path):
    more = RATES | {"actor.epochs": [1, 2]}
    with pytest.raises(InputError, match=r"(?s)steps: 8 -> 9.*parameters\.actor\.epochs"):
        Study(copy, plan_of(tmp_path, more, {"steps": 9}))
    assert_whole(copy.path, 6)


def test_a_study_that_never_took_a_step_accepts_the_corrected_space(tmp_path, folder):
    Study(folder, plan_of(tmp_path)).begin({"actor.lr": 1e-4}, None)
    assert Study(folder, plan_of(tmp_path, base={"steps": 9})).trials == []


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"?\n" + b[100:]]
)
def test_the_journal_is_mended_from_the_folder(copy, tmp_path, damage):
    copy.journal_path.write_bytes(damage(copy.journal_path.read_bytes()))
    Study(copy, plan_of(tmp_path, trials=6))
    assert_whole(copy.path, 6)


def test_a_result_written_just_before_a_kill_is_not_run_again(plain, copy, tmp_path):
    copy.write_trial(plain.trials[5].model_copy(update={"state": "running", "score": None}))
    assert Study(copy, plan_of(tmp_path, trials=6)).trials == plain.trials


def test_the_api_gives_frames_and_needs_no_ray_for_a_finished_study(plain, copy, tmp_path):
    result = api.sweep(write_space(tmp_path), study=copy.path, trials=6)
    frame = result.frame()
    assert frame.loc[result.best.number, "score"] == best_trial(plain.trials).score
    assert list(frame["params.actor.lr"]) == [trial.params["actor.lr"] for trial in plain.trials]
    assert list(result.metrics(result.best.number).index) == list(range(9))


def test_a_new_study_starts_from_the_winner_of_an_earlier_one(plain, tmp_path, folder):
    study = sweep(plan_of(tmp_path, trials=1, start_from=str(plain.folder.path)), folder)
    assert study.trials[0].params == best_trial(plain.trials).params


def test_a_step_budget_counts_across_restarts_and_is_never_passed(tmp_path, folder):
    for budget in (20, 20, 40):
        trials = sweep(plan_of(tmp_path, budget=budget), folder).trials
        assert budget - 8 < sum(trial.steps for trial in trials) <= budget
        assert folder.read_spent().steps == sum(trial.steps for trial in trials)
        assert folder.read_manifest().trials == len(trials)


@pytest.mark.parametrize("unit", ["hours", "gpu-hours"])
def test_a_time_budget_stops_new_trials_and_then_saves_the_running_ones(tmp_path, folder, unit):
    plan, two = plan_of(tmp_path, budget=f"10{unit}"), Placement(cpus=1, gpus=1, slots=2)
    dispatcher = Dispatcher(Study(folder, plan), two)
    job = dispatcher.next_job()
    assert dispatcher.report(job, Progress(step=2, total_steps=8, seconds=3 * 3600)) is None
    assert dispatcher.next_job() is None  # at 1.5 hours a step, a second trial does not fit
    folder.write_spent(folder.read_spent().model_copy(update={"hours": 10, "gpu_hours": 10}))
    assert Dispatcher(Study(folder, plan), two).next_job() is None
    if unit == "gpu-hours":
        assert dispatcher.report(job, Progress(3, 8, seconds=9 * 3600)) == Order("pause")


def test_confirmation_fits_the_budget_and_runs_the_settled_values_unaided(tmp_path, folder):
    # On two seeds a t-test needs six standard errors, which a real gain reaches only by luck.
    options = {"budget": 120, "confirm": True, "confirmation": {"top": 1, "seeds": 4}}
    plan = plan_of(tmp_path, {"actor.lr": [6e-3, 1e-2]}, {"actor.lr": 1e-7}, **options)
    trials = sweep(plan, folder).trials
    confirmation = folder.read_confirmation()
    leader, yours, settled = confirmation.reruns
    assert trials[0].baseline == "yours" and yours.number == 0
    assert confirmation.winner == leader.number == settled.number
    assert leader.interval[0] <= leader.mean <= leader.interval[1] and leader.mean > yours.mean
    assert plan.space.base.seed not in leader.seeds and leader.failure_rate == 0
    (first, *_) = [r for r in folder.reruns() if "settled" in r.path.name]
    config = load_run_config(first.config_path)
    assert config.watchdog.mode == "observe"
    assert config.actor.lr == trials[leader.number].settled["actor.lr"] < 6e-3
    assert folder.read_spent().steps <= 120
    runs = [folder.run(trial.number) for trial in trials] + folder.reruns()
    # Whatever the seed, evaluation uses the same prompts and random numbers.
    assert len({run.read_result().initial_score for run in runs}) == 1


def test_keep_yours_is_an_answer_and_a_new_trial_voids_it(tmp_path, folder):
    def plan(trials, confirm):
        settings = {"trials": trials, "scheduler": "none", "confirmation": {"seeds": 2}}
        same = {"model.max_tokens": [4096, 8192]}
        base = {"model.max_tokens": 2048, "steps": 4, "watchdog.mode": "observe"}
        return plan_of(tmp_path, same, base, confirm=confirm, **settings)

    sweep(plan(2, True), folder)
    assert (folder.read_confirmation().winner, folder.read_confirmation().tied_with) == (0, [1])
    sweep(plan(3, False), folder)
    assert folder.read_confirmation() is None


def test_with_no_healthy_trial_there_is_no_winner(tmp_path, folder):
    base = {"watchdog.mode": "observe", "steps": 4}
    study = sweep(plan_of(tmp_path, {"actor.lr": [0.1, 0.3]}, base, trials=2, confirm=True), folder)
    assert [trial.healthy for trial in study.trials] == [False, False]
    assert not folder.best_path.exists() and not folder.reruns()
    assert all(trial.constraints["health"] > 0 for trial in optuna_study(folder.path).trials)


def test_two_objectives_and_the_kl_budget_reach_optuna(tmp_path, folder):
    rates, settings = {"actor.lr": [1e-5, 1e-3]}, {"pareto": True, "kl_budget": 0.01}
    trials = sweep(plan_of(tmp_path, rates, trials=2, **settings), folder).trials
    (slow,) = [trial for trial in trials if trial.feasible]
    assert slow.params == {"actor.lr": 1e-5} and best_trial(trials) == slow
    assert [t.values for t in optuna_study(folder.path).best_trials] == [[slow.score, slow.kl]]


def test_a_full_disk_stops_the_sweep_without_failing_a_trial(plain, tmp_path, folder, monkeypatch):
    def append(path, line, real=files.append_line):
        if path.match("001/metrics.jsonl") and json.loads(line)["step"] == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(path, line)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Free some space"):
        patch.setattr(files, "append_line", append)
        sweep(plan_of(tmp_path, trials=2), folder)
    assert story(sweep(plan_of(tmp_path, trials=2), folder).trials) == story(plain.trials[:2])


def test_an_outside_trainer_that_finds_no_space_fails_its_rerun_once(tmp_path, folder):
    script = tmp_path / "train.sh"
    script.write_text(
        f'echo "$1" >> {tmp_path}/seeds; [ "$(wc -l < {tmp_path}/seeds)" -lt 9 ] || exit 0\n'
        'if [ "$1" -ge 1000 ]; then\n'
        '  echo "Traceback (most recent call last):"\n'
        '  echo "OSError: [Errno 28] No space left on device"; exit 1\n'
        "fi\n"
        'for n in 1 2 3 4 5 6 7 8; do echo "step:$n - critic/score/mean:0.$n"; done\n'
    )
    base = {"task": None, "command": ["sh", str(script), "{seed}", "{actor.lr}"]}
    sweep(plan_of(tmp_path, base=base, trials=1, confirm=True, confirmation={"seeds": 2}), folder)
    assert (tmp_path / "seeds").read_text().split() == ["0", "1000", "1001"]
    assert all("No space left" in rerun.read_result().reason for rerun in folder.reruns())
    assert folder.read_confirmation().reruns[0].failure_rate == 1


def test_a_constant_reward_is_refused_before_any_trial_takes_a_step(tmp_path, folder):
    (tmp_path / "flat.py").write_text("def score(solution_str, **_):\n    return 1.0\n")
    plan = plan_of(tmp_path, base={"reward.function": "flat.py:score"})
    dispatcher = Dispatcher(Study(folder, plan), Placement(cpus=1, gpus=0, slots=2))
    first, second = dispatcher.next_job(), dispatcher.next_job()
    assert dispatcher.report(second, Progress(total_steps=8)) == Order("wait")
    dispatcher.report(first, Execution(first).advance())
    assert dispatcher.report(second, Progress(total_steps=8)) == Order("pause")
    with pytest.raises(InputError, match="The reward is constant"):
        dispatcher.close()


def test_a_swept_reward_that_cannot_work_fails_only_its_own_trial(tmp_path, folder):
    (tmp_path / "r.py").write_text(
        "def flat(solution_str, **_):\n    return 1.0\n"
        "def seven(solution_str, **_):\n    return float('7' in solution_str)\n"
    )
    plan = plan_of(
        tmp_path, {"reward.function": ["r.py:flat", "r.py:seven"]}, {"steps": 2}, trials=2
    )
    Study(folder, plan).begin({"reward.function": f"{tmp_path}/r.py:flat"}, None)
    assert [trial.state for trial in sweep(plan, folder).trials] == ["failed", "complete"]


def test_a_trial_that_keeps_losing_its_process_fails_in_the_end(tmp_path, folder):
    plan = plan_of(tmp_path, base={"parallel.max_restarts": 1}, trials=2)
    dispatcher = Dispatcher(study := Study(folder, plan), ONE_AT_A_TIME)
    for _ in range(2):
        job = dispatcher.next_job()
        assert job.trial == 0
        dispatcher.report(job, Progress(end="lost", reason="it crashed"))
    assert (study.trials[0].state, dispatcher.next_job().trial) == ("failed", 1)
    assert study.trials[0].reason == "its process was lost 2 times: it crashed"


def test_a_trial_whose_process_was_lost_says_so(tmp_path, folder):
    dispatcher = Dispatcher(Study(folder, plan_of(tmp_path, trials=1)), ONE_AT_A_TIME)
    dispatcher.report(dispatcher.next_job(), Progress(end="lost", reason="it crashed"))
    run(dispatcher.next_job())
    (loss,) = [i.message for i in folder.run(0).read_incidents() if i.rule == "worker_lost"]
    assert loss == "Its process was lost (it crashed); went on from step 0."


@pytest.mark.parametrize("scheduler", ["pbt", "pb2"])
def test_a_population_finds_a_schedule_that_its_config_repeats(tmp_path, folder, scheduler):
    plan = plan_of(tmp_path, trials=3, scheduler=scheduler)
    sweep(plan, folder)
    trials = assert_whole(folder.path, 3)
    assert all(
        (trial.state, trial.steps, trial.generation) == ("complete", 8, 3) for trial in trials
    )
    heir = max(trials, key=lambda trial: len(trial.changes))
    assert heir.changes and all(1e-5 <= c.value <= 3e-3 for c in parse_changes(heir.changes))
    result = repeat(folder.run(heir.number).config_path, tmp_path)
    assert (result.score, result.kl) == (heir.score, heir.kl)


def test_a_kill_in_the_middle_of_an_exchange_changes_nothing(tmp_path, folder, monkeypatch):
    def die_once(study, trial, real=Study.update):
        if trial.changes:
            raise KeyboardInterrupt
        real(study, trial)

    plan = plan_of(tmp_path, trials=2, scheduler="pbt", population={"generations": 2})
    unbroken = sweep(plan, StudyFolder(tmp_path / "unbroken"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(population.Study, "update", die_once)
        sweep(plan, folder)
    assert story(sweep_with_crashes(plan, folder, every=1).trials) == story(unbroken.trials)


def test_pb2_follows_a_best_value_that_moves():
    def choice(bests):
        history = [
            Stretch(generation=g, number=n, values={"x": n / 7}, gain=-abs(n / 7 - b), carried=0)
            for g, b in enumerate(bests)
            for n in range(8)
        ]
        return pb2.choose(
            {"x": Range(low=0.0, high=1.0)}, history, [], len(bests), random.Random(0)
        )["x"]

    assert choice([0.3, 0.3]) == pytest.approx(0.3, abs=0.15)
    assert choice([0.3, 0.3, 0.8, 0.8]) == pytest.approx(0.8, abs=0.2)


def test_a_sweep_ranks_and_confirms_by_pass_at_k(tmp_path, folder):
    options = {"objective": "pass@2", "confirm": True, "confirmation": {"top": 1, "seeds": 2}}
    base = {"eval.n": 2, "steps": 4, "watchdog.mode": "observe"}
    (trial,) = sweep(plan_of(tmp_path, base=base, trials=1, **options), folder).trials
    assert trial.objective == folder.run(0).read_metrics()[-1].named["pass@2"] > trial.score
    assert optuna_study(folder.path).trials[0].value == trial.objective
    (rerun,) = folder.read_confirmation().reruns
    assert rerun.objective_mean > rerun.mean


def test_an_objective_that_no_run_measures_is_refused_before_any_step(tmp_path, folder):
    with pytest.raises(InputError, match="is fluency, but a run measures score"):
        sweep(plan_of(tmp_path, objective="fluency"), folder)
    assert not folder.has_work()


def test_a_study_that_began_without_yours_goes_on_without(tmp_path, folder):
    path = write_space(tmp_path, base={"steps": 2}, trials=1, baselines=["conservative"])
    Study(folder, begun := make_plan(load_search_space(path), yours=False))
    assert list(Sweep(path, study=folder.path).plan.baselines) == ["yours", "conservative"]
    sweep(begun, folder)
    resumed = Sweep(path, study=folder.path)
    resumed.run(resumed.check())
    assert [trial.baseline for trial in folder.read_trials()] == ["conservative"]
