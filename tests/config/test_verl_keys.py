import pytest

from autotune.config import keys
from autotune.config.loading import load_run_config
from autotune.integrations.verl.key_table import ALIASES, NEUTRAL, A, G, R
from autotune.integrations.verl.translation import canonical, is_verl_key, translate
from trainer.errors import InputError

IN_REWARD, IN_LOSS = f"{G}use_kl_in_reward", f"{A}use_kl_loss"


def test_the_table_names_only_real_keys():
    assert all(alias.key in keys.fields() for alias in ALIASES)
    assert all(is_verl_key(alias.verl) for alias in ALIASES if alias.verl)
    assert all(map(is_verl_key, NEUTRAL))


@pytest.mark.parametrize(
    ("written", "ours"),
    [
        ({"kl_coef": 0.1, "target_kl": 0.2}, {"kl.coef": 0.1, "kl.target": 0.2}),
        ({f"{G}init_kl_coef": 0.1, "kl.coef": 0.1}, {"kl.coef": 0.1}),
        ({f"{G}kl_ctrl": "moving_average"}, {"kl.controller": "adaptive"}),
        ({f"{G}kl_ctrl": 0.02}, {"kl.coef": 0.02}),
        ({f"{G}adv_estimator": "critic"}, {"algorithm": "ppo"}),
        ({f"{A}kl_loss_type": "low_var_kl+"}, {"kl.loss_estimator": "k3+"}),
        ({"actor.optim.lr": 1e-5}, {"actor.lr": 1e-5}),
        ({"reward_manager.clip_range": 2}, {"reward.clip": [-2, 2]}),
        ({IN_REWARD: True, IN_LOSS: True}, {"kl.placement": "both"}),
        ({IN_LOSS: "True"}, {"kl.placement": "loss"}),
        (
            {IN_REWARD: False, IN_LOSS: False, f"{G}kl_ctrl.kl_coef": 0.1, f"{A}kl_loss_coef": 0.1},
            {"kl.placement": "reward", "kl.coef": 0},
        ),
        (
            {f"{A}clip_ratio": 0.1, f"{A}clip_ratio_high": 0.3, f"{A}clip_ratio_low": None},
            {"actor.clip_low": 0.1, "actor.clip_high": 0.3},
        ),
        ({f"{A}grad_clip": 0.5, f"{A}optim.clip_grad": 1.0}, {"actor.max_grad_norm": 0.5}),
        ({"trainer.n_gpus_per_node": 4, "trainer.nnodes": 2}, {"workers": 8}),
        ({"trainer.total_epochs": 3, "trainer.total_training_steps": None}, {"epochs": 3}),
        (
            {"trainer.total_training_steps": 50, f"{A}optim.lr_warmup_steps": 5},
            {"steps": 50, "epochs": None, "actor.lr_warmup_ratio": 0.1},
        ),
        ({"custom_reward_function.path": "r.py"}, {"reward.function": "r.py:compute_score"}),
        ({"reward_model.enable": False, "reward_model.model.path": "unused"}, {}),
        ({"trainer.logger": ["console", "wandb"]}, {"tracking": ["wandb"]}),
        ({"trainer.save_freq": -1, f"{R}rollout.name": "???"}, {}),
        (
            {"data.train_batch_size": 8, f"{A}ppo_mini_batch_size": "${data.train_batch_size}"},
            {"data.batch_size": 8, "actor.mini_batch_size": 8},
        ),
    ],
)
def test_verls_values_mean_the_same_here(written, ours):
    translation = translate(written)
    assert translation.values == ours
    assert set(translation.origins.values()) <= written.keys()


def test_half_of_a_pair_combines_with_the_file_below(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("algorithm: {use_kl_in_reward: true}\nreward.function: r.py:old")
    config = load_run_config(path, [f"+{IN_LOSS}=True", "custom_reward_function.name=new"])
    assert (config.kl.placement, config.reward.function) == ("both", "r.py:new")


def test_keys_that_mean_nothing_are_listed_and_those_that_change_learning_say_so():
    written = {"trainer.project_name": "x", f"{R}rollout.top_k": -1, f"{R}rollout.top_p": 0.7}
    translation = translate(written)
    assert (translation.values, translation.ignored) == ({}, list(written))
    assert len(translation.cautions) == 1
    assert "top_p=0.7" in translation.cautions[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.projct_name=x"], "did you mean `trainer.project_name`"),
        ([f"{A}optim.lrr=1e-6"], f"did you mean `{A}optim.lr`"),
        (["kl_coef=0.1", f"{G}kl_ctrl.kl_coef=0.2"], "both set `kl.coef`"),
        ([f"{G}clip_ratio=0.1", f"{G}cliprange=0.2"], "both set `actor.clip_low`"),
        ([f"{G}adv_estimator=rloo"], "it can be gae, grpo"),
        (["trainer.nnodes=two"], "whole number"),
        (["data.train_files=${data.train_files}"], "circle"),
        (["data.train_files=${nowhere}"], "'nowhere' not found"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(overrides, message):
    with pytest.raises(InputError, match=message):
        load_run_config(None, overrides)


def test_canonical_leaves_alone_what_has_no_other_name():
    assert canonical(f"{A}optim.lr") == canonical("actor.lr") == "actor.lr"
    assert canonical("trainer.total_epochs") == "epochs"
    assert canonical("trainer.project_name") == "trainer.project_name"
