from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.config.loading import dump_config, flatten, load_run_config
from autotune.outside.export import in_effect
from autotune.outside.trl.export import to_trl
from autotune.outside.verl.export import overrides, to_verl
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Confirmation, Manifest, Rerun, TrialRecord
from autotune.verbs.exporting import export
from trainer.errors import InputError

SETTINGS = st.fixed_dictionaries(
    {"rollout.n": st.integers(2, 8), "actor.mini_batch_size": st.sampled_from([8, 32])},
    optional={
        "algorithm": st.sampled_from(
            ["ppo", "grpo", "rloo", "reinforce++", "reinforce++-baseline"]
        ),
        "actor.loss": st.sampled_from(["clip", "gspo", "cispo"]),
        "data.chat_template_kwargs.enable_thinking": st.booleans(),
        "rollout.top_p": st.floats(0.1, 1),
        "rollout.top_k": st.integers(0, 50),
        "steps": st.integers(1, 999),
        "actor.lr": st.floats(1e-8, 1e-2),
        "actor.clip_high": st.floats(0.1, 0.5),
        "actor.lr_schedule": st.sampled_from(["constant", "cosine"]),
        "critic.max_grad_norm": st.floats(0.1, 5),
        "kl.placement": st.sampled_from(["reward", "loss", "both"]),
        "kl.loss_coef": st.floats(1e-4, 1),
        "kl.estimator": st.sampled_from(["k1", "k2", "k3+"]),
        "data.shuffle": st.booleans(),
        "data.long_prompts": st.sampled_from(["filter", "truncate", "error"]),
        "reward.function": st.just("my rewards/r.py:score"),
        "reward.overlong_buffer_tokens": st.sampled_from([0, 64]),
        "advantage.filter_groups": st.booleans(),
        "advantage.max_refills": st.integers(1, 9),
    },
)


def config_of(**settings):
    return load_run_config(None, {"algorithm": "grpo", "rollout.n": 4} | settings)


@given(SETTINGS)
def test_an_export_to_verl_reads_back_as_the_same_run(settings):
    config = load_run_config(None, settings)
    again = flatten(load_run_config(None, overrides(to_verl(config).settings)))
    kept = {key: value for key, value in settings.items() if in_effect(config, key)}
    assert {key: again[key] for key in kept} == kept


def test_the_coefficient_takes_effect_in_verl_wherever_it_is_placed():
    in_reward = overrides(to_verl(config_of(kl_coef=0.02, algorithm="ppo")).settings)
    assert {"algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.kl_coef=0.02"} <= set(in_reward)
    exported = to_verl(
        config_of(kl_coef=0.02, **{"kl.placement": "loss", "kl.controller": "adaptive"})
    )
    assert exported.settings["actor_rollout_ref.actor.use_kl_loss"] is True
    assert exported.settings["actor_rollout_ref.actor.kl_loss_coef"] == 0.02
    assert not [key for key in exported.settings if "kl_ctrl" in key or key.startswith("critic")]
    for part in ("never adapts", "no step guard"):
        assert part in " ".join(exported.warnings)


@pytest.mark.parametrize("convert", [to_verl, to_trl])
def test_what_has_no_counterpart_is_listed(convert):
    exported = convert(config_of(**{"reward.clip": [-1, 1], "critic.shared": True}))
    assert exported.missing == ["reward.clip=[-1.0, 1.0]"]


@pytest.mark.parametrize("convert", [to_verl, to_trl])
@pytest.mark.parametrize(
    "settings",
    [
        {"rollout.tools": ["tools.py:add"], "rollout.max_turn_tokens": 64},
        {"rollout.environment": "game.py:Game"},
        {"data.demonstration_column": "solution"},
        {"model.quantization": "nf4"},
        {"rollout.stop": ["</answer>"], "kl.final_coef": 0.1, "data.system_prompt": "Be brief."},
    ],
)
def test_what_only_our_trainer_does_is_named(convert, settings):
    config = config_of(**settings, **{"model.lora_rank": 8})
    exported = convert(config)
    assert settings.keys() <= {item.partition("=")[0] for item in exported.missing}
    assert ("single responses" in " ".join(exported.warnings)) == config.has_episodes


def test_the_order_of_the_prompts_and_the_limit_of_turns_are_carried():
    config = config_of(**{"data.shuffle": False, "rollout.tools": "t.py:f", "rollout.max_turns": 3})
    assert "data.shuffle=false" in overrides(to_verl(config).settings)
    wanted = {"shuffle_dataset": False, "max_tool_calling_iterations": 2}
    assert wanted.items() <= to_trl(config).settings.items()
    assert "rollout.max_turns=3" in to_verl(config).missing


def test_trl_counts_responses_and_updates():
    config = config_of(steps=10, workers=2, **{"actor.mini_batch_size": 16, "actor.epochs": 3})
    settings = to_trl(config).settings
    each = 2 * settings["per_device_train_batch_size"]
    assert each * settings["gradient_accumulation_steps"] == 16 * 4
    assert each * settings["steps_per_generation"] == 32 * 4
    assert settings["max_steps"] == 10 * 2 * 3


@pytest.fixture
def study(tmp_path):
    folder = StudyFolder(tmp_path / "study")
    folder.write_manifest(Manifest(name="study", trials=2, parameters={}))
    for number, rate in enumerate((1e-5, 1e-2)):
        run = folder.run(number)
        run.write_config(dump_config(config_of(**{"actor.lr": rate}), run.path))
        trial = {"number": number, "state": "complete", "params": {}, "feasible": True}
        folder.write_trial(TrialRecord(**trial, score=number, settled={"actor.lr": 2e-4}))
    return folder


def test_another_trainer_gets_the_settled_values_and_we_repeat_the_sampled_ones(study, tmp_path):
    text, notes = export(study.path, "verl", None)
    assert "actor_rollout_ref.actor.optim.lr=0.0002" in text.splitlines()
    assert "untested" in " ".join(notes)
    assert yaml.safe_load(export(study.path, "trl", None)[0])["learning_rate"] == 2e-4
    export(study.path, "autotune", tmp_path / "best.yaml")
    assert load_run_config(tmp_path / "best.yaml") == config_of(**{"actor.lr": 1e-2})


def test_a_damaged_log_does_not_stop_the_export_of_fixed_values(study):
    whole = export(study.path, "verl", None)
    study.run(1).metrics_path.write_text("{not json\n{}\n")
    assert export(study.path, "verl", None) == whole


@pytest.mark.parametrize(("settled", "untested"), [(True, False), (False, True)])
def test_only_a_rerun_of_the_settled_values_tests_them(study, settled, untested):
    measured = {"seeds": [1], "test_scores": [1], "mean": 1, "interval": None, "failure_rate": 0}
    rerun = Rerun(number=1, settled=settled, **measured)
    study.write_confirmation(Confirmation(reruns=[rerun], winner=1, steps=10))
    assert ("untested" in " ".join(export(study.path, "verl", None)[1])) == untested


def test_a_commands_export_holds_only_what_the_command_was_given(tmp_path):
    top_p = "actor_rollout_ref.rollout.top_p"
    own = {f"outside.values.{top_p}": 0.9, "outside.values.mine": 1}
    config = config_of(command=["run", "{actor.lr}", "{values}"], **own)
    RunFolder(tmp_path).write_config(dump_config(config, tmp_path))
    text, notes = export(tmp_path, "verl", None)
    assert text.split() == ["actor_rollout_ref.actor.optim.lr=1e-06", f"{top_p}=0.9"]
    assert "outside.values.mine=1" in " ".join(notes)


def test_a_study_with_no_winner_exports_nothing(study):
    study.write_confirmation(Confirmation(reruns=[], winner=None, steps=10))
    with pytest.raises(InputError, match="no winner"):
        export(study.path, "verl", None)


def test_an_unhealthy_run_warns_and_a_missing_model_is_named(tmp_path):
    run = RunFolder(tmp_path)
    run.write_config(dump_config(config_of(**{"actor.lr": 1e-5}), tmp_path))
    run.write_result(RunResult(status="completed", problems=["the text is repetitive"]))
    assert "repetitive" in export(tmp_path, "trl", None)[1][0]
    with pytest.raises(InputError, match="holds no model"):
        export(tmp_path, "model", Path(tmp_path, "out"))


def test_trl_gets_the_loss_and_hears_of_what_it_cannot_do():
    cispo = to_trl(
        load_run_config({"algorithm": "rloo", "actor": {"loss": "cispo", "clip_high": 4}})
    )
    wanted = {"loss_type": "cispo", "epsilon_high": 5, "scale_rewards": "none"}
    assert wanted.items() <= cispo.settings.items()
    assert "RLOOTrainer" in " ".join(cispo.warnings)
    gspo = to_trl(load_run_config({"algorithm": "grpo", "actor.loss": "gspo"}))
    assert gspo.settings["importance_sampling_level"] == "sequence"


@pytest.mark.parametrize("to", [to_verl, to_trl])
def test_a_users_own_loss_and_several_rewards_are_named_as_missing(to, tmp_path):
    (tmp_path / "own.py").write_text("def loss(inputs): ...")
    own = {"actor.loss": f"{tmp_path}/own.py:loss", "reward.function": ["a.py:f", "b.py:g"]}
    exported = to(load_run_config(own))
    assert own.keys() <= {item.partition("=")[0] for item in exported.missing}


@pytest.mark.parametrize("asked", [2, 9])
def test_the_leader_of_an_unfinished_study_is_only_the_best_so_far(study, asked):
    study.write_manifest(Manifest(name="study", trials=asked, parameters={}))
    warning = "warning: it is only the best so far, since 2 of 9 trials have ended."
    assert (warning in export(study.path, "verl", None)[1]) == (asked == 9)
