"""What a config gets for the keys that it leaves out, and for those that are gone."""

import json
from contextlib import closing

import pytest

from autotune.config.loading import dump_config, flatten, load_run_config
from autotune.config.search_space import load_search_space
from autotune.config.upgrades import FORMER_DEFAULTS, RETIRED
from autotune.run.resuming import Resumption
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run
from autotune.verbs.training import load
from trainer.errors import InputError


def test_a_model_prompts_and_a_reward_are_enough():
    config = load_run_config(None)
    assert (config.algorithm, config.rollout.n, config.kl.placement) == ("grpo", 8, "loss")
    assert (config.actor.lr, config.rollout.engine) == ("auto", "auto")


@pytest.mark.parametrize(
    "values",
    [
        {"critic.lr": 1e-05},
        {"advantage.lam": 0.9},
        {"rollout.n": 1},
        {"task": "sentiment"},
        {"actor_rollout_ref.actor.optim.lr": 1e-06},
        {"command": ["true"]},
    ],
    ids=str,
)
def test_a_config_that_was_written_for_ppo_stays_ppo(values):
    assert load_run_config(None, values).algorithm == "ppo"


def test_so_do_all_the_trials_of_a_sweep_over_a_critics_key():
    space = load_search_space({"parameters": {"critic.lr": [1e-5, 1e-4]}})
    assert {one.algorithm for one in (space.base, *space.baselines().values())} == {"ppo"}


@pytest.mark.parametrize("key", sorted(RETIRED)[::8])
def test_a_key_that_is_gone_is_refused_with_its_upgrade_step(key):
    with pytest.raises(InputError, match=r"is gone.*CHANGELOG\.md\)$"):
        load_run_config(None, {key: 1})


def test_the_same_command_resumes_a_run_with_the_defaults_that_it_had(tmp_path):
    then = load_run_config(None, FORMER_DEFAULTS)
    listed = "".join(f"{key}: 1\n" for key in RETIRED)
    RunFolder(tmp_path).write_config(dump_config(then, tmp_path) + listed)
    assert flatten(load(None, (), None, None, tmp_path)[0]) == flatten(then)
    assert load(None, ["algorithm=rloo"], None, None, tmp_path)[0].actor.lr == "auto"
    assert load(None, (), None, None, tmp_path / "new")[0].algorithm == "grpo"


def test_a_released_run_whose_prompts_now_read_otherwise_does_not_resume_unasked(tmp_path):
    (data := tmp_path / "sums.csv").write_text(
        "prompt,answer\n" + "".join(f"{n}+11=,{n + 11}\n" for n in range(10, 90))
    )
    values = {"task": "arithmetic", "data.train": str(data), "data.batch_size": 4, "tracking": []}
    config, run = load_run_config(None, values), RunFolder(tmp_path / "run")
    with closing(open_run(config, run)) as opened:
        opened.checkpoint()
    Resumption(config, run).record(config)
    run.config_path.write_text(json.dumps(flatten(config) | dict.fromkeys(RETIRED, 1)))
    Resumption(config, run)
    samples = run.path / "samples.jsonl"
    samples.write_text(samples.read_text().replace("+11=", "+11= Think."))
    with pytest.raises(InputError, match="accept_changes=new_scores"):
        Resumption(config, run)
