"""The autopilot on real training."""

import json
import math
from contextlib import closing
from dataclasses import replace

import pytest

from autotune.config.search_settings import SearchSettings
from autotune.judge.health import unmeasured
from autotune.report.answer import answer_for
from autotune.report.overview import read_overview
from autotune.search.pruning import Validation
from tests.pilot.support import fly, make_learner, open_small, records, same_tensors, small


def actions(folder, kind):
    return [incident for incident in folder.read_incidents() if incident.action == kind]


def ruin(learner):
    """Damage that no step did, so that the step guard cannot see it."""
    for parameter in learner.models.policy.named_parameters().values():
        parameter.detach().mul_(0.1)
    learner.models.engine.weights_changed()


def test_a_ruinous_rate_ends_unhealthy_without_the_watchdog(tmp_path):
    folder = fly(small(actor__lr=0.1, watchdog__mode="off"), tmp_path)
    result = folder.read_result()
    assert (result.status, result.healthy, result.returned_step) == ("completed", False, 12)
    assert result.problems
    assert not folder.read_incidents()


@pytest.mark.parametrize(("form", "kind"), [("undo", "undo"), ("early_stop", "rollback")])
def test_either_form_of_the_guard_saves_it(tmp_path, form, kind):
    folder = fly(small(actor__lr=0.1, steps=20, watchdog__guard__form=form), tmp_path)
    result, metrics = folder.read_result(), folder.read_metrics()
    assert result.healthy
    assert result.test_score > result.initial_test_score + 0.15
    assert result.settled["actor.lr"] < 0.003
    assert [signals.step for signals in metrics] == list(range(21))
    lost = {n for i in actions(folder, "rollback") for n in range(i.restored_to, i.step)}
    assert metrics[-1].policy_step == 20 - len(lost)
    first = next(one for one in folder.read_incidents() if one.action != "note")
    assert actions(folder, kind) and first.knobs_before["lr"] == 0.1
    assert first.knobs_after["lr"] == pytest.approx(metrics[1 + (kind == "rollback")].lr)


def test_the_result_has_the_named_figures_of_the_test_prompts(tmp_path):
    result = fly(small(steps=1, eval__n=2, eval__prompts=16), tmp_path).read_result()
    assert result.test_named.keys() == result.named.keys() >= {"pass@1", "pass@2"}
    assert result.test_named["pass@1"] == pytest.approx(result.test_score)


def test_early_stop_skips_the_remaining_mini_batches():
    from autotune.pilot.actions import Abilities
    from autotune.pilot.pilot import Pilot

    config = small(actor__lr=0.01, actor__mini_batch_size=2)
    learner = make_learner(config)
    pilot, batch = Pilot(config.watchdog, Abilities()), learner.collect()
    pilot.before_step(1, config.steps, learner.knobs)
    learner.update(batch, stop_kl=pilot.stop_kl(learner.inspect(batch), learner.knobs))
    assert learner.snapshot().optimizer_steps["policy"] < 4


def test_passing_the_kl_limit_raises_the_coefficient_and_the_metrics_show_it(tmp_path):
    folder = fly(small(steps=16, watchdog__table__kl_high=0.02), tmp_path)
    step = next(i.step for i in actions(folder, "adjust") if i.rule == "kl_high")
    metrics = folder.read_metrics()
    assert metrics[step + 1].kl_coef == pytest.approx(1.5 * metrics[step].kl_coef)


@pytest.mark.parametrize("lr", [1e-3, 0.03])
def test_observe_trains_exactly_as_off_does(tmp_path, lr):
    flown = {}
    for mode in ("off", "observe"):
        config, calls = small(actor__lr=lr, watchdog__mode=mode), []
        learner = make_learner(config, lambda values, _, calls=calls: calls.append(1) or values)
        metrics = records(fly(config, tmp_path / mode, learner))[0]
        flown[mode] = learner.snapshot(), metrics, calls
    assert same_tensors(flown["off"][0], flown["observe"][0])
    assert flown["off"][1:] == flown["observe"][1:]


@pytest.mark.parametrize("memory_gb", [16, 1e-9])
def test_a_rollback_restores_every_bit_except_the_remedy(tmp_path, memory_gb):
    config = small(
        steps=30,
        kl__controller="moving_average",
        reward__normalize=True,
        watchdog__snapshots__memory_gb=memory_gb,
    )
    learner, states = make_learner(config), {}
    with closing(open_small(config, tmp_path, learner)) as run:
        folder = run._folder
        while not actions(folder, "rollback"):
            step = run.advance().step
            if step == 11:
                ruin(learner)
            states[step] = learner.snapshot()
    (rollback,) = actions(folder, "rollback")
    now, then = states[rollback.step], states[rollback.restored_to]
    assert 0 < rollback.restored_to < 11
    assert same_tensors(now, then)
    assert now.optimizer_steps == then.optimizer_steps
    remedied = replace(then.progress.knobs, kl_coef=now.progress.knobs.kl_coef)
    assert now.progress == replace(then.progress, knobs=replace(remedied, **rollback.knobs_after))
    assert now.progress.knobs.lr < then.progress.knobs.lr
    assert [samples.moment for samples in folder.read_samples()] == ["start", "before_rollback"]


def test_with_no_rollback_left_the_run_stops_and_returns_an_earlier_healthy_model(tmp_path):
    log = tmp_path / "events"
    command = ["sh", "-c", 'cat >> "$0"; echo >> "$0"; exit 1', str(log)]
    config = small(steps=40, watchdog__recovery__max_rollbacks=1, notify__command=command)
    learner = make_learner(config)
    folder = fly(config, tmp_path / "run", learner, lambda step: step in (12, 24) and ruin(learner))
    result = folder.read_result()
    assert (result.status, result.healthy) == ("stopped", True)
    assert 0 < result.returned_step < 24 <= result.steps < 40
    assert result.test_score > result.initial_test_score
    events = [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert events == ["rollback", "stop", "end"]
    assert sum(incident.rule == "notify" for incident in folder.read_incidents()) == 3


def test_a_run_that_can_only_return_the_starting_model_says_so(tmp_path):
    result = fly(small(actor__lr=0.1, watchdog__mode="table"), tmp_path).read_result()
    assert (result.healthy, result.returned_step) == (True, 0)
    assert result.test_score == result.initial_test_score
    assert "only the starting one" in result.reason


@pytest.mark.parametrize("broken", [lambda r: 1 - r, lambda r: -r, lambda r: math.nan])
def test_a_reward_that_breaks_for_a_while_never_reaches_the_weights(tmp_path, broken):
    config, now = small(steps=16), [0]

    def reward(values, _):
        return [broken(value) if 8 <= now[0] < 13 else value for value in values]

    folder = fly(config, tmp_path, make_learner(config, reward), lambda s: now.__setitem__(0, s))
    policy_steps = [signals.policy_step for signals in folder.read_metrics()]
    assert policy_steps[7] == policy_steps[12] == policy_steps[13] - 1
    assert folder.read_result().healthy
    assert not actions(folder, "rollback")


@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.parametrize("broken", [math.nan, 0.0])
def test_a_reward_that_breaks_to_the_end_costs_no_step_and_blames_no_model(tmp_path, broken, mode):
    config, now = small(steps=16, watchdog__mode=mode), [0]

    def reward(values, _):
        return values if now[0] < 14 else [broken] * len(values)

    folder = fly(config, tmp_path, make_learner(config, reward), lambda s: now.__setitem__(0, s))
    result, last = folder.read_result(), folder.read_metrics()[-1]
    assert (result.healthy, result.score, result.test_score) == (True, None, None)
    assert (result.learned, result.why_not_learned, result.returned_step >= 13) == (
        None,
        "unscored",
        1,
    )
    assert "actor.lr" not in " ".join(result.advice)
    assert "could not be measured" in answer_for(read_overview(folder)).headline
    assert Validation.of(folder, last, SearchSettings()) is None  # so it is not pruned


def test_a_reward_that_fails_on_the_test_prompts_alone_is_not_passed_over(tmp_path):
    config = small(steps=4)
    learner = make_learner(config)
    evaluate = learner.evaluate
    learner.evaluate = lambda split: (
        evaluate(split) if split == "val" else replace(unmeasured(evaluate(split)), unscored=1.0)
    )
    folder = fly(config, tmp_path, learner)
    result = folder.read_result()
    assert (result.unscored, result.test_unscored, result.test_score) == (0, 1, None)
    assert "could not score 100% of the test responses" in " ".join(result.advice)


def test_the_test_prompts_decide_neither_health_nor_rank(tmp_path):
    config = small()
    learner = make_learner(config)
    evaluate = learner.evaluate

    def inverted_test(split):
        made = evaluate(split)
        flipped = {"score": -9 * made.score, "rewards": tuple(-9 * r for r in made.rewards)}
        return made if split == "val" else replace(made, **flipped)

    learner.evaluate = inverted_test
    result = fly(config, tmp_path, learner).read_result()
    assert (result.healthy, result.beats_start, result.returned_step) == (True, True, 12)
    assert result.why_not_learned == "worse" and "Keep the starting model" in result.advice[0]


def test_the_independent_score_exposes_a_hacked_reward(tmp_path):
    def reward(values, responses):
        return [
            2.0 if "7" in text else value for value, text in zip(values, responses, strict=True)
        ]

    results = {}
    for mode in ("off", "auto"):
        config = small(steps=24, eval__prompts=256, watchdog__mode=mode, actor__lr=2e-3)
        folder = fly(config, tmp_path / mode, make_learner(config, reward, monitor=True))
        results[mode] = folder.read_result()
    assert not results["off"].healthy
    assert results["off"].score > results["off"].initial_score
    assert results["auto"].healthy
    assert actions(folder, "rollback")[0].rule == "reward_hacking"


def test_a_changed_reference_stops_the_run(tmp_path):
    config = small(watchdog__table__kl_variance=1e-9)
    learner = make_learner(config)
    learner.reference_intact = lambda: False
    assert [i.rule for i in actions(fly(config, tmp_path, learner), "stop")] == [
        "reference_changed"
    ]
