import json
import math

import pytest

from autotune.config.verl.translation import is_verl_key
from autotune.outside.doctor.advice import advise
from autotune.outside.doctor.doctor import diagnose
from autotune.outside.doctor.words import as_json, headline
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from benchmarks.doctor import harder, real, synthetic
from tests.logs import samples
from tests.logs.samples import ONSET, RAY, healthy, run, verl_console
from trainer.signals import Signals


def test_the_labelled_logs(shared):
    cases = [case for case in real.load(shared / "logs") if case.label != "unclear"]
    assert [
        case.path.name for case in cases if not case.is_right(case.records, case.diagnosis)
    ] == []
    [case] = [case for case in cases if case.path.name == "verl-ppo-negative-kl.csv"]
    assert any(f.rule == "kl_negative" and f.step < 150 for f in case.diagnosis.findings)
    index = json.loads((shared / "logs" / "index.json").read_text())
    rewards = {entry["file"]: entry["reward_key"] for entry in index}
    for case in cases:
        assert rewards[case.path.name] in [use.key for use in case.diagnosis.keys]


def test_the_harder_logs(shared):
    answers = harder.answers(shared / "more-logs")
    assert len(answers) == len(harder.EXPECTED)
    assert [answer for answer in answers if answer["wrong"]] == []


def test_synthetic_runs_of_many_kinds():
    for collapses, verdict in ((False, "healthy"), (True, "collapsed")):
        curves = [synthetic.curve(seed, collapses=collapses) for seed in range(20)]
        assert [real.replay(curve.records).verdict for curve in curves] == [verdict] * 20


def test_breaches_of_the_table_are_no_findings(read):
    rows = "".join(f"{row['step']},{row['reward']},0.5,0.05\n" for row in healthy())
    diagnosis = read("step,reward,kl,entropy\n" + rows)
    assert diagnosis.verdict == "healthy"
    assert diagnosis.findings == []


def test_a_run_resumed_from_before_its_collapse_is_healthy(read):
    diagnosis = read(verl_console(run() + healthy(80)[30:]))
    assert diagnosis.verdict == "healthy"
    assert {"collapse", "resumed"} <= {finding.rule for finding in diagnosis.findings}


def test_repeated_lines_count_once(read):
    twice = read(verl_console([row for row in run() for _ in range(2)]))
    assert as_json(twice, None) == as_json(read(verl_console(run())), None)


def test_a_run_that_came_back_is_healthy_and_says_so(read):
    diagnosis = read(verl_console(run(50) + healthy(90)[50:]))
    assert diagnosis.verdict == "healthy"
    assert "recovered" in [finding.rule for finding in diagnosis.findings]


def test_a_lasting_partial_fall_is_degraded_and_a_fresh_dip_is_not(read):
    def rows(steps):
        return [r | {"reward": r["reward"] - 0.22 * (r["step"] > 60)} for r in healthy(steps)]

    assert read(verl_console(rows(90))).verdict == "degraded"
    assert read(verl_console(rows(64))).verdict == "healthy"


def test_nan_in_the_loss_is_an_alarm_and_elsewhere_no_more_than_a_warning(read):
    def spoiled(key, steps):
        return verl_console([r | {key: math.nan} if r["step"] in steps else r for r in healthy()])

    assert read(spoiled("entropy", range(20, 61))).sound
    assert read(spoiled("reward", [20, 35])).sound
    assert read(spoiled("loss", [20])).verdict == "degraded"
    diagnosis = read(spoiled("loss", range(50, 61)))
    assert (diagnosis.verdict, diagnosis.trouble.step) == ("collapsed", 50)


def saves(steps):
    return "".join(f"{RAY}local_global_step_folder: ckpt/a/global_step_{step}\n" for step in steps)


def test_verl_is_told_to_resume_from_before_the_onset_with_the_new_rate(read):
    diagnosis = read(saves((10, 20, 30, 40, 50)) + verl_console(run()))
    # The weights saved at step 40 are the ones that scored badly at step 41.
    assert diagnosis.checkpoint.path == "ckpt/a/global_step_30"
    advice = advise(diagnosis)
    assert "entropy went from 0.4" in advice.cause
    assert "actor_rollout_ref.actor.optim.lr=1e-06" in advice.changes
    assert "actor_rollout_ref.actor.kl_loss_coef=0.01" in advice.changes
    assert advice.resume == [
        "trainer.resume_mode=resume_path",
        "trainer.resume_from_path=ckpt/a/global_step_30",
        "'actor_rollout_ref.actor.checkpoint.load_contents=[model,optimizer]'",
    ]
    assert all(is_verl_key(o.strip("'").partition("=")[0]) for o in advice.changes + advice.resume)


def test_the_coefficient_to_raise_is_the_one_in_use(read):
    text = verl_console(run()).replace("\n", " - critic/kl:0.01 - critic/kl_coeff:0.005\n")
    assert "algorithm.kl_ctrl.kl_coef=0.02" in advise(read(text)).changes


def test_a_removed_checkpoint_is_not_offered(read):
    removal = f"{RAY}Checkpoint manager remove previous save local path: /a/global_step_30/actor\n"
    assert read(saves((20, 30)) + removal + verl_console(run())).checkpoint.step == 20


@pytest.mark.parametrize(
    ("write", "change"),
    [
        (samples.trainer_state, "learning_rate=1e-06"),
        (samples.openrlhf_console, "--actor_learning_rate 1e-06"),
        (samples.csv, "learning rate: 1e-06"),
    ],
)
def test_advice_is_in_the_trainers_own_words(read, write, change):
    assert change in advise(read(write(run()))).changes


def test_a_healthy_run_gets_no_advice(read):
    assert advise(read(verl_console(healthy()))) is None


def test_a_run_stalled_at_the_length_limit_is_told_to_raise_it(read):
    diagnosis = read("{'loss': 0, 'reward': 0, 'completion_length': 256, 'epoch': 0}\n" * 30)
    assert diagnosis.verdict == "stalled"
    assert advise(diagnosis).changes == ["max_completion_length=512"]


def test_a_short_log_of_zeros_is_stalled_too(read):
    assert read("step,reward\n1,0\n2,0\n3,0\n4,0\n").verdict == "stalled"


def test_a_validation_score_that_is_wiped_out_is_a_collapse(read):
    scores = {10: 0.5, 20: 0.6, 30: 0.6, 40: 0.05, 50: 0.04}
    rows = [f"{r['step']},{r['reward']},{scores.get(r['step'], '')}\n" for r in healthy()]
    diagnosis = read("step,reward,eval_acc\n" + "".join(rows))
    assert (diagnosis.verdict, diagnosis.newest_sound_step) == ("collapsed", 30)


def own_run(path, rows, positions, **result):
    folder = RunFolder(path)
    folder.append_metrics(Signals(0, 0, score=0.3))
    for step, (row, position) in enumerate(zip(rows, positions, strict=True), 1):
        folder.append_metrics(Signals(step, position, reward=row["reward"]))
    folder.write_result(RunResult(**{"status": "completed"} | result))
    return diagnose(path)


def test_our_own_run_is_judged_without_what_was_rolled_back(tmp_path):
    diagnosis = own_run(tmp_path, run(45) + healthy()[45:], [*range(1, 45), *range(38, 54)])
    assert (diagnosis.format, diagnosis.records) == ("autotune", 60)
    assert (diagnosis.verdict, diagnosis.ended) == ("healthy", "finished")
    assert diagnosis.notices == ["Steps that were taken back are left out: 7."]


def test_our_own_runs_result_is_heard(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    failed = own_run(tmp_path / "a", run(), range(1, 61), status="failed", reason="a worker died")
    assert (failed.trouble.onset_step, failed.failure.quote) == (ONSET, "a worker died")
    unwell = own_run(tmp_path / "b", healthy(), range(1, 61), problems=["the text is repetitive"])
    assert headline(unwell) == "Degraded: the text is repetitive."
