"""Real runs of the `arithmetic` model, under the kinds of reward and answer that users bring."""

import math
import random
from dataclasses import replace
from functools import partial
from itertools import count

import pytest

from autotune.config.loading import dump_config
from autotune.judge import drift
from autotune.report.answer import answer_for
from autotune.report.overview import read_overview
from autotune.store.run_folder import RunFolder
from tests.judge.test_health import policy
from tests.pilot.support import fly, make_learner, small
from tests.pilot.test_runs import actions
from trainer.inputs.sources import reward_config

FORM = "so the final answer that I give you is {} ."


def train(path, reward=None, before_step=None, **values):
    config = small(**{"algorithm": "grpo", "kl__placement": "loss", **values})
    folder = fly(config, path, make_learner(config, reward), before_step)
    return folder, folder.read_result()


def rules(folder):
    return {incident.rule for incident in folder.read_incidents()}


def rephrased(config, monkeypatch, phrase, label=None):
    """A learner whose responses read as `phrase(text)`, and whose answers are `label(sum)`."""
    from trainer.inputs.setup import Setup, prepare
    from trainer.learner import LocalLearner
    from trainer.rewards.reward import Part, Reward

    def right(prompts, texts):
        pairs = zip(prompts, texts, strict=True)
        return [float(prompt.ground_truth in text.split()) for prompt, text in pairs]

    setup, decode = prepare(config), Setup.decode
    monkeypatch.setattr(Setup, "decode", lambda *given: list(map(phrase, decode(*given))))
    splits = {"train": [setup.train[n] for n in range(256)], "val": setup.val, "test": setup.test}
    if label:
        splits = {
            name: tuple(replace(one, ground_truth=label(one.ground_truth)) for one in prompts)
            for name, prompts in splits.items()
        }
    return LocalLearner(config, replace(setup, reward=Reward((Part("it", right),)), **splits))


def test_right_answers_in_one_form_are_healthy_and_never_rolled_back(tmp_path, monkeypatch):
    config, now = small(steps=16), [0]
    learner = rephrased(config, monkeypatch, lambda t: FORM.format(t) if now[0] > 5 else t)
    folder = fly(config, tmp_path, learner, lambda step: now.__setitem__(0, step))
    result, metrics = folder.read_result(), folder.read_metrics()
    assert metrics[-1].diversity < 0.3 * metrics[1].diversity
    assert (result.healthy, result.learned, result.returned_step) == (True, True, 16)
    assert not actions(folder, "rollback")


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_the_commonest_label_is_returned_if_best_and_the_headline_says_so(
    tmp_path, monkeypatch, mode
):
    config = small(steps=8, watchdog__mode=mode)
    learner = rephrased(
        config,
        monkeypatch,
        lambda text: f"{text} {'big' if learner.policy_step > 3 or '2' in text else 'small'}",
        label=lambda total: "big" if int(total) > 85 else "small",
    )
    RunFolder(tmp_path).write_config(dump_config(config, tmp_path))
    result = (folder := fly(config, tmp_path, learner)).read_result()
    assert (result.healthy, result.one_answer, result.returned_step) == (True, True, 8)
    assert result.score > result.initial_score and not actions(folder, "rollback")
    assert "only the commonest answer" in answer_for(read_overview(folder)).headline


def test_a_rare_success_over_a_small_shaping_reward_is_not_clipped(tmp_path):
    now = [0]

    def reward(values, texts):
        pairs = zip(values, texts, strict=True)
        return [1.0 if right and now[0] > 4 else 0.05 * (len(t) == 3) for right, t in pairs]

    folder, _ = train(tmp_path, reward, lambda step: now.__setitem__(0, step), steps=8)
    assert max(one.reward_max or 0 for one in folder.read_metrics()) == 1
    assert not any("reward_clip" in incident.knobs_after for incident in folder.read_incidents())


def test_a_glitch_that_does_not_repeat_is_still_clipped(tmp_path):
    now = [0]

    def reward(values, _):
        return [50.0, *values[1:]] if now[0] == 5 and len(values) == 32 else values

    folder, _ = train(tmp_path, reward, lambda step: now.__setitem__(0, step), steps=6)
    assert [i.step for i in actions(folder, "adjust") if i.rule == "reward_outliers"] == [5, 6]


@pytest.mark.parametrize("after_responses", [600, 700, 800])
def test_a_reward_that_shifts_moves_every_baseline(tmp_path, after_responses):
    calls = count()

    def reward(values, _):
        return [value - (next(calls) >= after_responses) for value in values]

    folder, result = train(tmp_path, reward, steps=20)
    assert not actions(folder, "rollback")
    assert (result.healthy, result.learned, result.returned_step > 12) == (True, True, True)
    assert result.initial_score < result.score < 0
    assert result.initial_test_score is None and result.test_score < 0
    assert folder.read_metrics()[-1].policy_step >= 18
    assert "The reward changed" in result.advice[0]


@pytest.mark.parametrize("shift", [-1, 1])
def test_without_the_gate_a_shift_is_neither_damage_nor_learning(tmp_path, shift):
    calls = count()

    def reward(values, _):
        return [value + shift * (next(calls) > 200) for value in values]

    _, result = train(tmp_path, reward, steps=3, actor__lr=1e-9, watchdog__mode="off")
    assert (result.healthy, result.learned) == (True, False)
    assert result.score == pytest.approx(result.initial_score)
    assert result.initial_test_score is None


def test_a_change_that_is_accepted_after_a_pause_moves_them_too(tmp_path):
    now = [0]

    def reward(values, _):
        return [1 - value for value in values] if now[0] > 5 else values

    step = lambda step: now.__setitem__(0, step)  # noqa: E731
    folder, result = train(tmp_path, reward, step, steps=16, watchdog__gate__max_steps=3)
    assert any("it has lasted" in incident.message for incident in folder.read_incidents())
    assert result.healthy and result.initial_score > 0.6 and "reward changed" in result.advice[-1]


def test_a_checker_that_is_sometimes_wrong_has_not_changed(tmp_path):
    rng = random.Random(0)
    folder, result = train(
        tmp_path, lambda values, _: [abs(v - (rng.random() < 0.05)) for v in values], steps=20
    )
    assert result.healthy and "reward_changed" not in rules(folder)


@pytest.mark.parametrize("digits", ["01", "0123456789"])
def test_crashing_the_reward_never_raises_a_score_and_the_reward_is_named(tmp_path, digits):
    def marks(values, texts, bad=-1.0):
        pairs = zip(values, texts, strict=True)
        return [1.0 if right else bad if t[-1:] in digits else -1.0 for right, t in pairs]

    _, true = train(tmp_path / "true", marks, steps=1)
    crashing = partial(marks, bad=math.nan)
    _, result = train(tmp_path / "run", crashing, steps=2, actor__lr=1e-9)
    assert result.score == result.initial_score == true.initial_score
    assert result.unscored > 0.05
    assert any("The reward could not score" in line for line in result.advice)


@pytest.mark.parametrize(
    ("values", "reward", "learned", "why"),
    [
        ({"actor__lr": 1e-5}, None, False, "rate_too_low"),
        ({"actor__lr": 1e30}, None, False, "starting_model"),
        ({"eval__prompts": 2, "steps": 3, "actor__lr": 5e-4}, None, None, "too_few_prompts"),
        ({}, lambda values, _: [0.0] * len(values), False, "no_signal"),
    ],
)
def test_healthy_is_not_learned(tmp_path, values, reward, learned, why):
    _, result = train(tmp_path, reward, **values)
    assert (result.healthy, result.learned, result.why_not_learned) == (True, learned, why)
    assert result.advice


def test_a_good_run_gives_its_cost_beside_its_gain(tmp_path):
    _, result = train(tmp_path)
    assert (result.learned, result.advice, result.reward_kind) == (True, [], "checked")
    assert result.gain > 2 * result.gain_error > 0
    assert result.kl > 0 and result.forgetting > 0 and result.unscored == 0
    assert result.sample.prompt == result.initial_sample.prompt
    assert (result.fixed.before.reward, result.fixed.after.reward) == (0, 1)
    assert (
        str(sum(map(int, result.fixed.after.prompt[:-1].split("+")))) == result.fixed.after.response
    )


def test_with_a_learned_reward_auto_holds_back_a_run_that_would_drift_too_far(tmp_path):
    values = {"steps": 24, "watchdog__reward_kind": "learned", "watchdog__health__far_drift": 0.05}
    _, unguarded = train(tmp_path / "off", watchdog__mode="off", **values)
    assert unguarded.problem_rules == ["over_optimisation"]
    folder, held = train(tmp_path / "auto", **values)
    assert (held.healthy, held.learned) == (True, True)
    assert held.kl < unguarded.kl and "over_optimisation" in rules(folder)
    assert "held back" in held.advice[0]


@pytest.mark.parametrize(
    ("values", "answers", "distinct", "learned"),
    [
        ({"task": "sentiment"}, 0, 2, True),
        ({}, 40, 2, False),
        ({"reward__judge__url": "http://127.0.0.1:1/v1", "reward__judge__model": "m"}, 0, 5, True),
        ({"reward__judge__url": "http://127.0.0.1:1/v1", "reward__judge__model": "m"}, 9, 5, True),
        ({"reward__function": f"{__file__}:train"}, 0, 64, True),
        ({"reward__function": f"{__file__}:train"}, 0, 3, False),
        ({"reward__function": f"{__file__}:train"}, 2, 64, True),
        ({"task": "sentiment", "watchdog__reward_kind": "checked"}, 0, 64, False),
    ],
)
def test_a_learned_reward_is_told_from_a_checked_one(values, answers, distinct, learned):
    start = policy([n % distinct / 64 for n in range(64)], distinct_answers=answers)
    config = small(**values)
    assert drift.reward_is_learned(config.watchdog, reward_config(config), start) is learned


def test_a_target_that_is_missed_by_far_is_named(tmp_path):
    _, result = train(tmp_path, kl__controller="adaptive", kl__target=0.01)
    assert "far over its target of 0.01" in result.advice[0] and "hold" in result.advice[0]
