"""What a verdict, a cause and a remedy rest on."""

import json
import math
import random

import pytest

from autotune.cli.doctor_output import print_diagnosis
from autotune.outside.doctor.advice import advise
from autotune.outside.doctor.page import Curves
from autotune.outside.doctor.words import facts, headline
from benchmarks.doctor import real
from tests.logs import samples
from tests.logs.samples import RAY, healthy, run, verl_console
from tests.logs.test_endings import OOM, TRACEBACK
from trainer.signals import Signals


def logged(steps, **columns):
    """verl's console. Each column is a function of the step, whose None is left out."""
    rng, lines = random.Random(1), []
    reward = columns.pop("reward", lambda step: min(0.7, 0.3 + step / 100))
    for step in range(1, steps + 1):
        values = {key.replace("__", "/"): make(step) for key, make in columns.items()}
        values["critic/score/mean"] = reward(step) + rng.gauss(0, 0.02)
        items = (f"{key}:{value}" for key, value in values.items() if value is not None)
        lines.append(f"step:{step} - {' - '.join(items)}\n")
    return "".join(lines)


def trl_ppo(steps, kl, reward, entropy=lambda step: 40):
    rng = random.Random(2)
    return "".join(
        f"{{'objective/kl': {kl(step)}, 'objective/entropy': {entropy(step)}, "
        f"'objective/scores': {reward(step) + rng.gauss(0, 0.02)}, 'episode': {step}}}\n"
        for step in range(1, steps + 1)
    )


def rules(findings):
    return [finding.rule for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (logged(60), "Healthy: reward rose"),
        (logged(60, reward=lambda step: 0.5), "No fault found, and no clear gain"),
        (logged(4), "Too early to tell"),
        (logged(200, reward=lambda step: 0.6 - step / 2000), "Warning: reward fell"),
    ],
    ids=range(4),
)
def test_only_a_gain_is_called_healthy(read, text, words):
    assert headline(read(text)).startswith(words)


@pytest.mark.parametrize("first", [1, 30])
def test_updates_that_never_apply_are_a_stall(read, first):
    diagnosis = read(logged(45, actor__grad_norm=lambda step: math.nan if step >= first else 1))
    assert (diagnosis.verdict, diagnosis.trouble.onset_step) == ("stalled", first)
    assert "every update is skipped" in headline(diagnosis)
    advice = advise(diagnosis)
    assert ("set-up" in advice.cause, advice.changes, advice.resume) == (True, [], [])


@pytest.mark.parametrize("key", ["actor__kl_loss", "critic__grad_norm", "actor__ppo_kl"])
def test_a_nan_in_any_driving_column_is_a_finding(read, key):
    once = read(logged(60, **{key: lambda step: math.nan if step == 9 else 0.01}))
    assert (rules(once.findings), once.warnings) == (["not_a_number"], [])
    always = read(logged(60, **{key: lambda step: math.nan}))
    assert headline(always).startswith("Warning:")
    assert "NaN or infinite in every record" in headline(always)
    assert "bf16" in advise(always).remarks[0]


def test_a_standing_warning_leads_with_its_advice_and_a_past_one_does_not(read):
    diagnosis = read(logged(60, rollout_corr__kl=lambda step: 0.4))
    assert "disagree by 0.4" in headline(diagnosis)
    advice = advise(diagnosis)
    assert (advice.changes, advice.resume) == (
        ["algorithm.rollout_correction.rollout_is=token"],
        [],
    )
    past = read(logged(60, rollout_corr__kl=lambda step: 0.4 * (step < 20)))
    assert headline(past).startswith("Healthy")


def test_kl_that_runs_away_while_entropy_vanishes_needs_validation_to_pass(read):
    drift = {"actor__kl_loss": lambda s: s / 50, "actor__entropy": lambda s: 0.97**s}
    diagnosis = read(logged(150, **drift))
    assert (diagnosis.verdict, diagnosis.trouble.rule) == ("degraded", "mode_collapse")
    assert read(logged(150, **drift, eval_acc=lambda s: None if s % 10 else s / 200)).sound


def test_a_fall_that_is_still_under_way_is_degraded(read):
    diagnosis = read(logged(420, reward=lambda step: min(0.7, 0.7 - (step - 400) / 80)))
    assert diagnosis.verdict == "degraded"
    assert 398 <= diagnosis.trouble.onset_step <= 408


def validated(**sets):
    def column(right, size):
        return lambda step: None if step % 10 else right[step // 10 - 1] / size

    steps = 10 * len(next(iter(sets.values()))[0])
    return logged(steps, **{f"val/test_score/{name}": column(*of) for name, of in sets.items()})


def test_each_validation_set_is_weighed_by_its_own_noise(read):
    small = ([3, 1, 4, 5, 6, 7, 8, 2], 30)
    assert rules(read(validated(aime=small)).findings) == []
    steady, fallen = (
        [371, 378, 383, 386, 391, 388, 393, 389],
        [371, 378, 383, 386, 391, 388, 350, 299],
    )
    assert rules(read(validated(aime=small, math=(steady, 500))).findings) == []
    diagnosis = read(validated(aime=small, math=(fallen, 500)))
    assert (diagnosis.verdict, diagnosis.newest_sound_step) == ("degraded", 60)
    assert "math from 0.779 to 0.649" in headline(diagnosis)


def test_one_set_that_falls_while_the_others_hold_is_a_warning(read):
    steady = ([371, 378, 383, 386, 391, 388, 393, 389], 500)
    diagnosis = read(
        validated(a=steady, b=steady, c=([371, 378, 383, 386, 391, 388, 330, 299], 500))
    )
    assert (diagnosis.verdict, rules(diagnosis.warnings)) == ("healthy", ["validation_falling"])


def test_one_low_validation_is_no_finding_but_is_told_if_it_is_the_last(read):
    right = [371, 378, 383, 386, 391, 388, 393, 310]
    assert headline(read(validated(a=(right, 500)))).startswith("Warning: validation ended low")
    assert rules(read(validated(a=([*right, 390], 500))).findings) == []


def test_a_rising_reward_does_not_hide_a_validation_that_ends_below_its_start(read):
    swings = validated(a=([254, 281, 274, 229, 161, 175, 47, 142, 148, 88, 175], 500))
    assert headline(read(swings)).startswith("Degraded: validation score fell from 0.5")


def test_a_summed_kl_is_judged_by_its_trend(read):
    fell = read(trl_ppo(150, lambda s: s / 15, lambda s: min(0.6, 1.2 - s / 110)))
    assert fell.verdict == "collapsed"
    assert "KL went from 0.1333 to 9.933" in advise(fell).cause
    paid = read(trl_ppo(150, lambda s: s / 15, lambda s: s / 150))
    assert rules(paid.findings) == []
    negative = read(trl_ppo(80, lambda s: -s / 2, lambda s: 0.5))
    assert "KL is negative, at -40" in headline(negative)
    assert "generation settings" in advise(negative).remarks[0]
    noisy = read(trl_ppo(80, lambda s: 1, lambda s: 0.5, entropy=lambda s: 40 + 3 * s))
    assert rules(noisy.warnings) == ["summed_entropy_shift"]


@pytest.mark.parametrize(
    ("dump", "entropy"), [("'loss_agg_mode': 'seq-mean-token-sum',\n", 4), ("", 80)]
)
def test_verls_sums_over_the_response_are_divided_by_its_length(read, dump, entropy):
    columns = {"actor__entropy": lambda s: entropy, "actor__kl_loss": lambda s: 2}
    read(dump + logged(9, **columns, response_length__mean=lambda s: 200))
    assert {(r.entropy, r.kl) for r in read.records} == {(entropy / 200, 0.01)}


@pytest.mark.parametrize(("growth", "words"), [(5, "leaks memory"), (0, "host ran out of memory")])
def test_a_full_host_is_not_blamed_on_the_gpu(read, growth, words):
    killed = (
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."
    )
    text = logged(40, perf__cpu_memory_used_gb=lambda step: 100 + growth * step)
    advice = advise(read(f"{text}{TRACEBACK}{killed}\n"))
    assert (words in advice.cause, advice.changes) == (True, [])


def test_a_cache_that_fills_once_is_no_leak(read):
    text = logged(40, perf__cpu_memory_used_gb=lambda step: 200 - 100 / step)
    assert rules(read(text).findings) == []


DUMP = f"""{RAY}{{'actor_rollout_ref': {{'actor': {{'entropy_coeff': 0,
{RAY}    'kl_loss_coef': 0.005,
{RAY}    'optim': {{'lr': 3e-06, 'warmup_style': 'constant'}},
{RAY}    'ppo_max_token_len_per_gpu': 16384, 'ppo_micro_batch_size_per_gpu': 8,
{RAY}    'use_dynamic_bsz': False, 'use_kl_loss': True}}}},
{RAY} 'critic': {{'optim': {{'lr': 1e-05}}, 'ppo_micro_batch_size_per_gpu': 64}}}}
"""


def test_the_config_dump_gives_the_old_values(read):
    def changes(dump, text):
        return [change.rpartition(".actor.")[2] for change in advise(read(dump + text)).changes]

    rounded = verl_console([row | {"lr": 0.0} for row in run()])
    assert changes(DUMP, rounded) == ["optim.lr=1e-06", "kl_loss_coef=0.02"]
    assert "<a third" in changes(DUMP.replace("constant", "cosine"), rounded)[0]
    crashed = f"{verl_console(healthy())}{TRACEBACK}{OOM}\n"
    assert changes(DUMP, crashed) == ["ppo_micro_batch_size_per_gpu=4"]
    assert changes(DUMP.replace("False", "True"), crashed) == ["ppo_max_token_len_per_gpu=8192"]


@pytest.mark.parametrize("write", [verl_console, samples.trainer_state])
def test_advice_starts_from_the_learning_rate_in_force(read, write):
    rows = [r | {"lr": 5e-5 * (1 + math.cos(math.pi * r["step"] / 60))} for r in run()]
    advice = advise(read(write(rows)))
    [change] = [change for change in advice.changes if "lr=" in change or "rate=" in change]
    assert float(change.partition("=")[2]) == pytest.approx(rows[40]["lr"] / 3, rel=0.05)
    assert advice.reasons[0].startswith(f"The learning rate was {rows[40]['lr']:.3g}.")


def trl(rows):
    return "".join(f"{ {'step': step, 'loss': 0.0, **row} }\n" for step, row in enumerate(rows, 1))


def test_no_gradient_while_groups_differ_is_not_blamed_on_the_reward(read):
    rows = [{"reward": r["reward"], "grad_norm": 0.0} for r in healthy()[20:]]
    for alike, words in ((0.2, "set-up"), (1.0, "The reward does not tell")):
        diagnosis = read(trl(row | {"frac_reward_zero_std": alike} for row in rows))
        assert (diagnosis.verdict, words in advise(diagnosis).cause) == ("stalled", True)


def test_a_run_that_its_first_update_broke_is_started_again(read):
    diagnosis = read(trl({"reward": reward, "kl": 0.001} for reward in [1.4, *[0.0] * 20]))
    advice = advise(diagnosis)
    rows = dict(facts(diagnosis, advice))
    assert "first update, or the first weight sync" in advice.cause
    assert ("Start again" in rows["Checkpoint"], "Resume" in rows) == (True, False)


def test_a_healthy_run_that_breaches_the_tables_collapse_row_is_healthy(read):
    diagnosis = read(logged(120, reward=lambda step: 0.3 + step / 300 - 0.25 * (60 < step < 65)))
    assert diagnosis.verdict == "healthy"


def test_the_chart_leaves_out_what_a_resumed_job_undid():
    curves = Curves()
    for order, step in enumerate((1, 2, 3, 4, 3)):
        curves.add(Signals(step, reward=order, kl=1 if step == 4 else None))
    assert [list(part) for part in curves["reward"]] == [[1, 2, 3], [0, 1, 4]]
    assert not curves["kl"][0]


def eight_responses(level, seed, steps=200):
    rng = random.Random(seed)
    rewards = [sum(rng.random() < level(step) for _ in range(8)) / 8 for step in range(steps)]
    return real.replay([Signals(step, reward=reward) for step, reward in enumerate(rewards, 1)])


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_reward_that_sinks_and_stays_is_degraded_and_a_brief_peak_is_not(seed):
    sunk = eight_responses(lambda step: 0.7 if step < 100 else 0.45, seed)
    assert sunk.verdict == "degraded"
    assert 75 <= sunk.trouble.onset_step <= 115
    assert eight_responses(lambda step: 0.8 if 90 < step < 100 else 0.45, seed).sound


SHORTENS = {"response_length__mean": lambda step: 320 if step < 60 else 30}


def test_a_change_of_behaviour_stays_in_the_headline_with_what_would_tell_it_apart(read):
    diagnosis = read(logged(300, **SHORTENS, reward=lambda step: 0.5 + step / 3000))
    assert headline(diagnosis).startswith("Warning: response length fell from 320 to 30.")
    assert "held-out" in advise(diagnosis).remarks[0]


def test_a_burst_of_long_responses_neither_undoes_a_shortening_nor_makes_one(read):
    def length(step):
        return 250 if 100 <= step < 103 else 50

    assert read(logged(200, response_length__mean=length)).warnings == []
    shortened = logged(
        200, response_length__mean=lambda s: 320 if s < 3 else 15 if s < 35 else length(s)
    )
    assert "length fell from 320" in headline(read(shortened))


def test_with_a_falling_validation_a_change_of_behaviour_is_the_cause(read):
    def score(step):
        return None if step % 20 else (301 if step < 70 else 221) / 500

    diagnosis = read(logged(200, **SHORTENS, eval_acc=score))
    assert diagnosis.verdict == "degraded"
    assert "validation" in headline(diagnosis)
    assert "length fell from 320 to 30" in headline(diagnosis)
    assert "say far less" in advise(diagnosis).cause


def test_the_checkpoint_to_take_lies_before_an_earlier_collapse(read):
    def reward(step):
        return 0.8 if step < 110 else 0.65 if 125 < step < 155 else 0.1

    diagnosis = read(logged(200, reward=reward))
    assert (diagnosis.trouble.onset_step, diagnosis.best_stretch.last) == (155, 108)
    assert dict(facts(diagnosis, None))["Checkpoint"].endswith("to 108.")


def test_each_change_has_its_old_value_and_its_reason(read):
    advice = advise(read(DUMP + verl_console(run())))
    assert [reason.partition(". ")[0] for reason in advice.reasons] == [
        "The learning rate was 3e-06",
        "The KL coefficient was 0.005",
    ]
    assert len(advice.changes) == 2


def test_a_penalty_that_was_off_is_turned_on_and_its_coefficient_is_the_old_value(read):
    advice = advise(read(DUMP.replace("True", "False") + verl_console(run())))
    assert "actor_rollout_ref.actor.use_kl_loss=true" in advice.changes
    assert advice.reasons[1].startswith("The KL coefficient was 0.005.")


def test_a_run_whose_validation_ends_below_its_start_is_not_called_healthy(read):
    assert "no clear gain" in headline(read(validated(a=([301, 299, 303, 287], 500))))


def test_a_validation_in_percent_that_loses_a_third_is_no_collapse(read):
    scores = [46.2, 45.4, 44.8, 45.2, 41.2, 37.0, 36.0, 33.0, 30.6, 30.0]
    diagnosis = read(logged(100, eval_acc=lambda s: None if s % 10 else scores[s // 10 - 1]))
    assert diagnosis.verdict == "degraded"


def test_a_reward_that_stays_at_its_floor_has_collapsed_on_any_scale():
    rewards = [2.5 * (step * 7 % 9) / 8 for step in range(35)] + [0.0] * 25
    records = [Signals(step, reward=reward) for step, reward in enumerate(rewards, 1)]
    assert real.replay(records).verdict == "collapsed"


def test_a_reward_that_is_no_longer_logged_is_a_warning(read):
    rows = [row | {"reward": None} if row["step"] > 34 else row for row in healthy()]
    diagnosis = read("".join(json.dumps(row) + "\n" for row in rows))
    assert headline(diagnosis).startswith("Warning: no reward was logged after step 34")


def test_a_leak_is_told_from_where_it_began(read):
    text = logged(120, perf__cpu_memory_used_gb=lambda step: 280 if step < 9 else 151 + step)
    assert "from 160 to 271 GB" in headline(read(text))


def test_a_healthy_run_has_nothing_to_change_and_shows_no_fixed_threshold(read, capsys, tmp_path):
    diagnosis = read(logged(80, actor__kl_loss=lambda step: 0.25))
    print_diagnosis(tmp_path, diagnosis, advise(diagnosis))
    assert capsys.readouterr().out.rstrip().endswith("There is nothing to change.")
