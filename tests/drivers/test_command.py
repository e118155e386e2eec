"""What real verl and TRL jobs do to a supervisor that sees only their output and checkpoints."""

import shutil
from contextlib import closing

import pytest

from autotune.config.loading import load_run_config
from autotune.outside.command.placeholders import Filler
from autotune.store.run_folder import RunFolder
from autotune.verbs import steer
from autotune.verbs.opening import open_run
from tests.outside.test_placeholders import EXAMPLES
from tests.outside.test_supervisor import RESUMES, config_of, eventually, launch, run_through
from trainer.errors import InputError

COLLAPSES = {"actor.lr": 1.6e-3, **RESUMES}


def incidents(folder, rule):
    return [one for one in folder.read_incidents() if rule in (one.rule, one.action)]


def test_a_checkpoint_that_verl_has_emptied_is_not_gone_back_to(tmp_path):
    config = config_of("--keep=1", **COLLAPSES)
    with closing(open_run(config, RunFolder(tmp_path))) as run:
        run.advance()
        eventually((tmp_path / "trainer/1/global_step_60/data.pt").exists)
        list(iter(run.advance, None))
        result = run.finish()
    assert [one.restored_to for one in incidents(RunFolder(tmp_path), "rollback")] == [0]
    assert (result.status, result.healthy, result.score) == ("completed", True, 0.9)


def test_a_checkpoint_that_goes_between_the_verdict_and_the_restart_is_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    with closing(open_run(config_of("--keep=99", **COLLAPSES), folder)) as run:
        while not incidents(folder, "rollback"):
            run.advance()
        point = incidents(folder, "rollback")[0].restored_to
        shutil.rmtree(tmp_path / f"trainer/1/global_step_{point}/actor")
        list(iter(run.advance, None))
        assert run.finish().status == "completed"
    assert launch(folder, 2)["resume"].endswith(f"global_step_{point - 5}")
    assert "deleted" in incidents(folder, "restart")[0].message


def test_trl_arguments_count_updates_and_so_does_the_restart(tmp_path):
    sizes = {"steps": 15, "data.batch_size": 8, "actor.mini_batch_size": 2, "algorithm": "grpo"}
    folder, result = run_through(config_of("{trl_arguments}", **COLLAPSES, **sizes), tmp_path)
    (rollback,) = incidents(folder, "rollback")
    assert launch(folder, 1)["steps"] == "60"
    assert launch(folder, 2)["steps"] == str(60 - rollback.step + rollback.restored_to)
    assert (result.status, result.steps, result.score) == ("completed", 60, 0.9)


def test_a_trainer_that_runs_longer_than_steps_is_still_restarted(tmp_path):
    folder, result = run_through(config_of("--max_steps=60", **COLLAPSES, steps=10), tmp_path)
    assert launch(folder, 2)["resume"] and (result.status, result.score) == ("completed", 0.9)


def test_training_reward_is_not_called_a_validation(tmp_path):
    assert not run_through(config_of("--validates=0"), tmp_path)[1].validated


def test_the_home_folder_is_spelled_out_as_a_shell_would(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a b")
    run = load_run_config(EXAMPLES / "verl_run.yaml", {"outside.values.files": ["~/x"]})
    arguments = Filler(run).arguments([*run.command, "--a=~/y", "{data.val}", "~5", "b~/c"])
    assert arguments[0] == "/home/a b/venvs/verl/bin/python"
    assert arguments[-4:] == ["--a=/home/a b/y", "/home/a b/data/gsm8k/test.parquet", "~5", "b~/c"]
    assert not any("~" in argument for argument in arguments[:-2])


def test_a_new_value_reaches_the_trainer_when_it_has_next_saved(tmp_path):
    folder = RunFolder(tmp_path)
    with closing(open_run(config_of(**RESUMES), folder)) as run:
        for signals in iter(run.advance, None):
            if signals.step == 7:
                with pytest.raises(InputError, match=r"these can: actor.lr, kl.coef"):
                    steer.set_knobs(tmp_path, None, ["actor.epochs=2"])
                steer.set_knobs(tmp_path, None, ["actor.lr=3e-4"])
        result = run.finish()
    assert launch(folder, 2)["lr"] == "0.0003" and launch(folder, 2)["resume"].endswith("step_10")
    assert (result.steps, result.settled) == (60, {"actor.lr": 3e-4})


@pytest.mark.parametrize("style", ["verl", "trl"])
@pytest.mark.parametrize(("chosen", "share"), [([], 2 / 3), (["hard"], 1 / 3)])
def test_the_score_is_the_mean_of_all_validation_sets_or_of_the_chosen(
    tmp_path, style, chosen, share
):
    config = config_of("--sets", "--format", style, **{"outside.score_sets": chosen})
    folder, result = run_through(config, tmp_path)
    assert [result.initial_score, result.score] == pytest.approx([0.2 * share, 0.9 * share])
    assert result.named == pytest.approx({"score/sums": 0.9, "score/hard": 0.3})
    validated = [one for one in folder.read_metrics() if one.score]
    assert [one.step for one in validated] == list(range(0, 61, 10))
    assert all(one.score == pytest.approx(one.named["score/sums"] * share) for one in validated)
    assert result.validated and result.healthy and not incidents(folder, "score_falling")


def test_an_unknown_validation_set_fails_at_once_and_names_the_known(tmp_path):
    _, result = run_through(config_of("--sets", **{"outside.score_sets": ["hrad"]}), tmp_path)
    assert (result.status, result.steps) == ("failed", 0)
    assert "hrad" in result.reason and "hard" in result.reason


@pytest.mark.parametrize("contents", ["[model,optimizer]", "[model,optimizer,extra]"])
def test_a_schedule_that_starts_again_does_so_from_the_rate_that_was_in_force(tmp_path, contents):
    resume = [*RESUMES["outside.resume_command"], f"actor.checkpoint.load_contents={contents}"]
    settings = {"actor.lr": 1.6e-3, "outside.resume_command": resume}
    folder, _ = run_through(config_of("--decays", **settings), tmp_path)
    (rollback,) = incidents(folder, "rollback")
    share = 1 if "extra" in contents else 0.9**rollback.restored_to
    assert float(launch(folder, 2)["lr"]) == pytest.approx(0.8e-3 * share)
