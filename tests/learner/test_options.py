"""Each setting and knob does what it says, and impossible combinations are refused."""

import itertools
import subprocess
import sys
from dataclasses import fields, replace

import pytest
import torch
from pydantic import ValidationError
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from tests.learner.support import identical, make_config, make_learner, tensors, train
from trainer.algorithms.shaping import Moments
from trainer.errors import InputError
from trainer.inputs.setup import prepare
from trainer.state.position import Position, next_batch
from trainer.step.score import shaped_rewards
from trainer.step.settings import fallback_keys, initial_knobs, step_settings

BASE = {"steps": 4, "kl.coef": 0.1, "actor.epochs": 2, "actor.lr": 3e-3}


def weights_after(values, **knobs):
    learner = make_learner(BASE | values)
    learner.set_knobs(replace(learner.knobs, **knobs))
    train(learner, 3)
    return tensors(learner, "policy/weight")


@pytest.fixture(scope="module")
def baseline():
    return weights_after({})


def test_the_same_config_trains_the_same_weights(baseline):
    assert identical(weights_after({}), baseline)


@pytest.mark.parametrize(
    "values",
    [
        {"seed": 1},
        {"actor.mini_batch_size": 4},
        {"actor.clip_low": 0.01},
        {"actor.clip_high": 0.01},
        {"actor.dual_clip": 1.01},
        {"actor.lr_warmup_ratio": 0.5},
        {"critic.lr_schedule": "cosine"},
        {"critic.clip": 1e-4},
        {"kl.placement": "loss"},
        {"kl.final_coef": 0},
        {"advantage.gamma": 0.5},
        {"advantage.lam": 0.5},
        {"reward.overlong_buffer_tokens": 2},
        {"reward.normalize": True},
    ],
    ids=str,
)
def test_no_setting_is_inert(values, baseline):
    assert not identical(weights_after(values), baseline)


@pytest.mark.parametrize(
    ("knob", "key", "value"),
    [
        ("kl_coef", "kl.coef", 0.5),
        ("kl_controller", "kl.controller", "adaptive"),
        ("kl_estimator", "kl.estimator", "k3+"),
        ("entropy_coef", "actor.entropy_coef", 0.1),
        ("epochs", "actor.epochs", 1),
        ("critic_lr", "critic.lr", 1e-2),
        ("reward_clip", "reward.clip", (0.0, 0.5)),
    ],
)
def test_turning_a_knob_equals_setting_its_key(knob, key, value, baseline):
    turned = weights_after({}, **{knob: value})
    assert identical(turned, weights_after({key: value}))
    assert not identical(turned, baseline)


@pytest.mark.parametrize(
    ("placement", "loss_coef", "expected"),
    [
        ("reward", 0.5, (0.2, 0)),
        ("loss", None, (0, 0.2)),
        ("loss", 0.5, (0, 1.0)),
        ("both", None, (0.2, 0.2)),
        ("both", 0.5, (0.2, 0.5)),
    ],
)
def test_doubling_the_kl_knob_acts_wherever_the_penalty_is(placement, loss_coef, expected):
    config = make_config({"kl.coef": 0.1, "kl.placement": placement, "kl.loss_coef": loss_coef})
    knobs = initial_knobs(config)
    settings = step_settings(config, replace(knobs, kl_coef=2 * knobs.kl_coef), 0, 10)
    assert (settings.reward_kl_coef, settings.loss_kl_coef) == expected


def test_the_controller_moves_after_the_step_that_used_the_old_coefficient():
    learner = make_learner({"kl.coef": 0.1, "kl.controller": "adaptive", "kl.horizon": 48})
    assert [s.kl_coef for s in train(learner, 2)] == pytest.approx([0.1, 0.09])


def test_a_grpo_run_cannot_turn_to_ppo():
    learner = make_learner({"algorithm": "grpo"})
    with pytest.raises(InputError, match="no critic"):
        learner.set_knobs(replace(learner.knobs, algorithm="ppo"))


@pytest.mark.parametrize(
    ("placement", "loss_coef", "weight"),
    [("reward", None, 0.1), ("reward", 0.5, 0.1), ("both", None, 0.1), ("both", 0.5, 0.5)],
)
def test_the_fallback_from_ppo_moves_kl_to_the_loss(placement, loss_coef, weight):
    values = {"kl.coef": 0.1, "kl.placement": placement, "kl.loss_coef": loss_coef, "rollout.n": 1}
    config = make_config(values | {"algorithm": "ppo"})
    knobs = replace(initial_knobs(config), algorithm="grpo")
    settled = make_config(values | {"algorithm": "grpo"} | fallback_keys(config, knobs))
    for one, its_knobs in [(config, knobs), (settled, initial_knobs(settled))]:
        settings = step_settings(one, its_knobs, 0, 10)
        assert (settings.reward_kl_coef, settings.loss_kl_coef) == (0, weight)
        assert settings.loss_estimator == "k3"


def test_after_the_fallback_a_run_learns_as_grpo_with_kl_in_the_loss():
    fallen = weights_after({"algorithm": "ppo", "kl.placement": "reward"}, algorithm="grpo")
    assert identical(fallen, weights_after({"algorithm": "grpo", "kl.placement": "loss"}))


def test_logged_rewards_stay_raw():
    values = {"reward.clip": (-1, 2), "reward.overlong_buffer_tokens": 2}
    config, learner = make_config(values), make_learner(values, lambda _, t: [7.0] * len(t))
    rollouts = learner.collect()
    settings = step_settings(config, learner.knobs, 0, 1)
    shaped = shaped_rewards(rollouts, config, settings, Moments())[0].sum(1)
    by_length = {1: 2, 2: 2, 3: 1.5, 4: 1}
    expected = [by_length[length] for length in rollouts.sequences.mask_BT.sum(1).tolist()]
    assert shaped.tolist() == pytest.approx(expected, abs=1e-5)
    assert learner.update(rollouts).reward == 7


@pytest.mark.parametrize("shared", [False, True])
def test_only_the_critic_learns_during_its_warm_up(shared):
    learner = make_learner({"critic.warmup_steps": 2, "critic.shared": shared})
    policy, critic = tensors(learner, "policy"), tensors(learner, "critic")
    train(learner, 2)
    assert identical(tensors(learner, "policy"), policy)
    assert not identical(tensors(learner, "critic"), critic)
    train(learner, 1)
    assert not identical(tensors(learner, "policy"), policy)


def test_the_critic_can_start_from_a_reward_model_with_the_policys_tokens(tmp_path):
    setup = prepare(make_config())
    scorer = AutoModelForSequenceClassification.from_pretrained(setup.model_path, num_labels=1)
    scorer.save_pretrained(tmp_path)
    setup.tokenizer.save_pretrained(tmp_path)
    learner = make_learner({"critic.path": str(tmp_path)})
    assert torch.equal(learner.models.critic.head.weight, scorer.score.weight)
    assert train(learner, 1)[0].critic_grad_norm > 0

    other = Tokenizer(WordLevel({"yes": 0, "no": 1}, unk_token="no"))
    PreTrainedTokenizerFast(tokenizer_object=other).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another tokenizer than the policy"):
        make_learner({"critic.path": str(tmp_path)})


def test_stop_kl_skips_the_remaining_mini_batches():
    def updates(stop_kl):
        learner = make_learner({"actor.mini_batch_size": 2, "actor.epochs": 2, "actor.lr": 1e-2})
        assert train(learner, 1, stop_kl=stop_kl)[0].update_kl > 0
        return learner.snapshot().optimizer_steps

    assert updates(1e-4) == {"policy": 1, "critic": 1}
    assert updates(1e9) == {"policy": 6, "critic": 6}


def test_update_kl_grows_with_the_square_of_a_small_rate():
    small, large = (
        train(make_learner({"actor.lr": lr}), 1, measure_kl=True)[0].update_kl
        for lr in (1e-5, 2e-5)
    )
    assert large / small == pytest.approx(4, rel=0.1)


def test_filtering_fills_the_batch_with_groups_that_have_signal():
    plain = make_learner({"algorithm": "grpo"}).collect()
    values = {"algorithm": "grpo", "advantage.filter_groups": True, "advantage.max_refills": 9}
    filtered = make_learner(values).collect()
    assert plain.signals.no_signal_groups > 0
    assert (filtered.rewards_B.view(6, 4).std(1) > 0).all()
    assert filtered.signals.reward == plain.signals.reward


def test_filtering_gives_up_on_a_reward_without_signal():
    calls = itertools.count()
    values = {"algorithm": "grpo", "advantage.filter_groups": True, "advantage.max_refills": 2}
    learner = make_learner(values, lambda _, texts: [float(next(calls))] * len(texts))
    assert train(learner, 1)[0].no_signal_groups == 1
    assert next(calls) == 3


def test_every_signal_that_applies_is_measured():
    (signals,) = train(make_learner({"critic.shared": True}), 1, measure_kl=True)
    absent = {field.name for field in fields(signals) if getattr(signals, field.name) is None}
    evaluation = {"score", "score_error", "monitor_score", "perplexity", "healthy"}
    evaluation |= {"forgetting", "unscored"}
    logs = {"summed_kl", "summed_entropy", "host_memory_gb", "taught"}
    logs |= {"turns", "tool_calls", "tool_errors", "void_turns", "repeated_turns", "turn_limit"}
    others = {"engine_kl", "effective_sample_size", "step_seconds", "rounding_kl"}
    assert absent == evaluation | logs | others


def test_length_in_epochs():
    prompts = len(prepare(make_config()).train)
    assert make_learner({"epochs": 2}).total_steps == 2 * (prompts // 6)


@pytest.mark.parametrize(("count", "size"), [(10, 3), (6, 6), (2, 5)])
def test_an_epoch_repeats_no_prompt_that_it_need_not(count, size):
    position, seen = Position(), []
    for _ in range(max(count // size, 1)):
        batch, position = next_batch(position, count, size, seed=0)
        assert len(batch) == size
        seen += batch
    assert len(set(seen)) == min(len(seen), count)
    assert next_batch(position, count, size, seed=0)[1].epoch > position.epoch


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"actor.mini_batch_size": 7}, r"\(7\) is larger than `data.batch_size` \(6\)"),
        ({"algorithm": "grpo", "rollout.n": 1}, "set `rollout.n` to 2 or more"),
        ({"advantage.filter_groups": True, "rollout.n": 1}, "needs groups"),
        ({"reward.overlong_buffer_tokens": 99}, "larger than `rollout.max_response_tokens`"),
        ({"critic.shared": True, "critic.path": "other"}, "names a separate critic"),
        ({"critic.warmup_steps": 5, "steps": 5}, "leaves none of the 5 `steps`"),
        ({"reward.clip": (1, -1)}, "from low to high"),
        ({"parallel.offload": True}, "needs `strategy: fsdp2`"),
        ({"actor.betas": (1, 0.9)}, "less than 1"),
    ],
)
def test_impossible_combinations_are_refused(values, message):
    with pytest.raises(ValidationError, match=message):
        make_config(values)


def test_one_worker_imports_neither_ray_nor_optuna():
    script = (
        "import sys; from trainer.build import build_learner; import trainer.config\n"
        "assert 'torch' not in sys.modules\n"
        "from tests.learner.support import make_config, train\n"
        "train(build_learner(make_config()), 1)\n"
        "assert not {'ray', 'optuna'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
