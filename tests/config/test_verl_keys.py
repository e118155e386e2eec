import pytest

from autotune.config import keys
from autotune.config.loading import differences, dump_config, flatten, load_run_config
from autotune.config.verl.key_table import ALIASES, A, G, R
from autotune.config.verl.translation import canonical, is_verl_key, translate
from autotune.config.verl.unsupported import UNSUPPORTED
from autotune.verbs.preflight import preflight_run
from trainer.errors import InputError

IN_REWARD, IN_LOSS = f"{G}use_kl_in_reward", f"{A}use_kl_loss"


def test_the_table_names_only_real_keys():
    assert all(alias.key in keys.fields() for alias in ALIASES)
    assert all(is_verl_key(alias.verl) for alias in ALIASES if alias.verl)
    named = [key for _, keys, _ in UNSUPPORTED for key in keys.split() if "*" not in key]
    assert [key for key in named if not is_verl_key(key)] == []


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
        (
            {"trainer.total_epochs": 2, f"{A}optim.lr_warmup_steps": 5},
            {"epochs": 2, "actor.lr_warmup_steps": 5},
        ),
        ({f"{G}adv_estimator": "reinforce_plus_plus"}, {"algorithm": "reinforce++"}),
        ({f"{A}policy_loss.loss_mode": "gspo"}, {"actor.loss": "gspo"}),
        ({f"{R}rollout.val_kwargs.n": 4}, {"eval.n": 4}),
        (
            {f"{R}model.lora.rank": 8, f"{R}model.lora_rank": 0, f"{R}model.lora_alpha": 16},
            {"model.lora_rank": 8, "model.lora_alpha": 32},
        ),
        (
            {"data.apply_chat_template_kwargs.enable_thinking": False},
            {"data.chat_template_kwargs.enable_thinking": False},
        ),
        (
            {"use_kl_loss": True, "kl_loss_type": "mse"},
            {"kl.placement": "loss", "kl.loss_estimator": "k2"},
        ),
        ({"reward_model.use_reward_loop": True}, {}),
        (
            {f"{R}rollout.top_p": 0.7, f"{R}rollout.top_k": -1},
            {"rollout.top_p": 0.7, "rollout.top_k": 0},
        ),
        ({f"{R}model.lora_adapter_path": "a"}, {"model.adapter": "a", "model.reference": "base"}),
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
    assert (translation.values, translation.refused) == (ours, {})
    assert set(translation.origins.values()) <= written.keys()


def test_half_of_a_pair_combines_with_the_file_below(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("algorithm: {use_kl_in_reward: true}\nreward.function: r.py:old")
    config = load_run_config(path, [f"+{IN_LOSS}=True", "custom_reward_function.name=new"])
    assert (config.kl.placement, config.reward.function) == ("both", "r.py:new")


def test_keys_that_do_not_change_learning_are_listed_and_let_through():
    written = {
        "trainer.project_name": "x",
        f"{R}rollout.multi_turn.enable": False,
        f"{R}model.override_config.attn_implementation": "eager",
        "critic.ppo_epochs": "${oc.select:actor_rollout_ref.actor.ppo_epochs,1}",
    }
    translation = translate(written)
    assert (translation.values, translation.refused) == ({}, {})
    assert translation.ignored == list(written)


REFUSED = {
    "data.image_key": "images",
    f"{R}rollout.multi_turn.enable": True,
    f"{A}policy_loss.loss_mode": "sapo",
    "data.truncation": "right",
    "critic.ppo_epochs": 2,
    f"{G}rollout_correction.rollout_is": "sequence",
    "my_fork.temperature_decay": 0.9,
    "my_fork.replay": True,
}


def test_all_that_changes_learning_is_refused_at_once_with_a_way_out_that_works(tmp_path):
    with pytest.raises(InputError, match="under `command:`") as refusal:
        load_run_config(REFUSED)
    *problems, way_out = str(refusal.value).splitlines()
    assert {line.split("`")[1] for line in problems} == REFUSED.keys()
    config = load_run_config(REFUSED, [way_out.split()[-1]])
    (tmp_path / "config.yaml").write_text(dump_config(config, tmp_path))
    assert set(load_run_config(tmp_path / "config.yaml").ignore_keys) == REFUSED.keys()
    assert "data.image_key" in preflight_run(config)[0]
    # A folder that was written when these keys were dropped goes on.
    assert differences(flatten(load_run_config(None)), flatten(config)) == []


def test_a_key_that_used_to_be_dropped_can_be_ignored_so_that_its_run_resumes():
    settings = {f"{R}rollout.top_p": 0.7, "rollout.top_k": 5}
    rollout = load_run_config(settings, ["ignore_keys=['*.top_p','*.top_k']"]).rollout
    assert (rollout.top_p, rollout.top_k) == (1, 5)


def test_only_the_named_keys_are_ignored():
    with pytest.raises(InputError, match=r"set ignore_keys=\[my_fork.\*,data.image_key\]"):
        load_run_config({"my_fork.a": 1, "data.image_key": "images"}, ["ignore_keys=[my_fork.*]"])


def test_a_higher_layer_can_withdraw_what_a_file_asks_for():
    file = {f"{R}rollout.multi_turn.enable": True, f"{G}adv_estimator": "remax"}
    overrides = [f"{R}rollout.multi_turn.enable=false", f"{G}adv_estimator=rloo"]
    assert load_run_config(file, overrides).algorithm == "rloo"


def test_hydras_mappings_and_the_at_sign_of_tutorials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("steps: 7")
    mapping = "+data.apply_chat_template_kwargs={enable_thinking:False,note:'a,b:c'}"
    config = load_run_config("@c.yaml", [mapping])
    assert config.data.chat_template_kwargs == {"enable_thinking": False, "note": "a,b:c"}
    assert config.steps == 7


def test_a_controller_beside_a_fixed_loss_coefficient_is_called_idle():
    settings = {IN_LOSS: True, f"{A}kl_loss_coef": 0.01, f"{G}kl_ctrl.type": "adaptive"}
    (warning,) = preflight_run(load_run_config(settings))
    assert "controller does nothing" in warning


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.projct_name=x"], "did you mean `trainer.project_name`"),
        ([f"{A}optim.lrr=1e-6"], f"did you mean `{A}optim.lr`"),
        (["kl_coef=0.1", f"{G}kl_ctrl.kl_coef=0.2"], "both set `kl.coef`"),
        ([f"{G}clip_ratio=0.1", f"{G}cliprange=0.2"], "both set `actor.clip_low`"),
        ([f"{G}adv_estimator=remax"], "(?s)it can be gae, grpo.*under `command:`"),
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
