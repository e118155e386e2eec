import gzip
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.outside.doctor.doctor import diagnose
from autotune.outside.doctor.words import as_json
from autotune.outside.logs.console import ConsoleParser
from autotune.outside.logs.key_table import KEYS, meaning
from autotune.outside.logs.keys import KeyMap
from tests.logs import samples
from tests.logs.samples import FORMATS, ONSET, RAY, healthy, run
from trainer.errors import InputError

CHATTER = f"""{RAY}{{'actor_rollout_ref': {{'actor': {{'entropy_coeff': 0, 'kl_loss_coef': 0.001}},
{RAY} 'nccl_timeout': 600, 'reward': {{'num_workers': 8}}, 'total_epochs': 15}}
{RAY}[response] Let's go step by step: step:1 - add the apples. Raise ValueError: if out of memory.
{RAY}[score] 1.0
WARNING 01-01 scheduler.py:1] Sequence group 7 is preempted by PreemptionMode.RECOMPUTE mode
INFO 01-01 model_runner.py:1] If out-of-memory error occurs during cudagraph capture, lower it.
"""


@pytest.mark.parametrize("write", FORMATS, ids=lambda write: write.__name__)
class TestEveryFormat:
    def test_gives_the_same_run(self, read, write):
        diagnosis = read(write(run()))
        assert (diagnosis.format, diagnosis.records) == (FORMATS[write], 60)
        assert [(r.step, r.reward) for r in read.records] == [
            (r["step"], r["reward"]) for r in run()
        ]
        assert (diagnosis.verdict, diagnosis.trouble.onset_step) == ("collapsed", ONSET)
        assert diagnosis.last_good_step == ONSET - 1

    def test_is_read_however_it_was_saved(self, read, write):
        text = write(run())
        findings = read(text).findings
        windows = text.replace("\n", "\r\n")
        for saved in (
            windows.encode("utf-8-sig"),
            windows.encode("utf-16"),
            gzip.compress(text.encode()),
        ):
            assert read(saved).findings == findings

    def test_cut_anywhere_keeps_its_earlier_findings(self, read, write):
        if write in (samples.long_csv, samples.json_columns):
            pytest.skip("it is ordered by metric, not by time")
        text = write(run())
        findings = read(text).findings
        for size in range(len(text) // 3, len(text), len(text) // 17):
            cut = read(text[:size])
            last = cut.last_step
            assert [f for f in cut.findings if f.step < last] == [
                f for f in findings if f.step < last
            ]


@given(st.sampled_from([samples.verl_console, samples.trl_console]), st.integers(1, 300))
def test_the_size_of_the_pieces_does_not_matter(write, size):
    text, parser = write(run(12)), ConsoleParser()
    records = [r for at in range(0, len(text), size) for r in parser.feed(text[at : at + size])]
    assert [record.reward for record in records] == [row["reward"] for row in run(12)]


@pytest.mark.parametrize("write", [samples.verl_console, samples.trl_console])
def test_unrelated_lines_change_nothing(read, write):
    clean = read(write(healthy(40)))
    noisy = read(CHATTER + write(healthy(40)).replace("\n", "\n" + CHATTER))
    assert as_json(noisy, None) == as_json(clean, None)
    assert (clean.verdict, clean.ended) == ("healthy", "unknown")


@pytest.mark.parametrize("buffered", [False, True])
def test_trl_steps_come_from_its_progress_bar(read, buffered):
    read(samples.trl_console(run()[4::5], buffered))
    assert [record.step for record in read.records] == list(range(5, 61, 5))


def test_trl_validation_has_its_own_bar_and_takes_no_step(read):
    rows = run()[4::5]
    validation = f"\n{samples.bar(0, 9)}{samples.bar(9, 9)}\x1b[A\r{' ' * 50}\r"
    validation += "{'eval_loss': 0.1, 'eval_reward': 0.25, 'epoch': 0.1}\n"
    read(
        samples.trl_console(rows[:2])
        + validation
        + samples.trl_console(rows[2:])[len(samples.bar(0)) :]
    )
    assert [r.step for r in read.records if r.reward is not None] == list(range(5, 61, 5))
    assert [(r.step, r.score) for r in read.records if r.score] == [(10, 0.25)]


def test_a_resumed_trl_run_that_outruns_its_bar_keeps_its_pace(read):
    metrics = f"\r{' ' * 50}\r{{'loss': 0.1, 'reward': 0.5, 'epoch': 0.0}}\n"
    read(samples.bar(0) + "".join(samples.bar(shown) + metrics for shown in (11, 11, 12, 14, 14)))
    assert [record.step for record in read.records] == [11, 12, 13, 14, 15]


def test_without_steps_it_counts_records_and_says_so(read):
    diagnosis = read("{'loss': 0.1, 'reward': 0.5, 'epoch': 0.0}\n" * 9)
    assert diagnosis.last_step == 9
    assert "no steps" in diagnosis.notices[0]


def test_without_a_bar_the_jobs_own_logging_steps_gives_the_steps(read):
    diagnosis = read("logging_steps=5,\n" + "{'loss': 0.1, 'reward': 0.5, 'epoch': 0.0}\n" * 9)
    assert (diagnosis.last_step, diagnosis.notices) == (45, [])


def test_every_key_in_the_table_means_its_own_signal():
    assert all(meaning(key)[0] == signal for signal, keys in KEYS.items() for key in keys)


def test_each_kl_goes_to_its_own_field_in_nats_per_token():
    def signals(**values):
        return KeyMap().signals({key.replace("__", "/"): v for key, v in values.items()}, 1)

    verl = signals(actor__kl_loss=0.1, actor__ppo_kl=0.2, rollout_corr__kl=0.3, actor__kl_coef=0.4)
    assert (verl.kl, verl.update_kl, verl.engine_kl, verl.kl_coef) == (0.1, 0.2, 0.3, 0.4)
    assert signals(objective__kl=20, tokens__responses_len_mean=50).kl == 0.4
    assert signals(reward_std="0.5").reward_variance == 0.25
    assert KeyMap().signals({"actor/lr(1e-4)": "0.010"}, 1).lr == pytest.approx(1e-6)


def test_verls_turns_and_tool_calls_are_not_taken_from_its_timings_or_its_validation():
    logged = {"timing_s/agent_loop/tool_calls/mean": 9, "val-aux/num_turns/mean": 9}
    signals = KeyMap().signals(logged | {"tool_call_counts/mean": 2, "num_turns/mean": 5}, 1)
    assert (signals.tool_calls, signals.turns) == (2, 5)


def test_a_kl_summed_over_an_unknown_length_is_kept_apart(read):
    line = (
        "{'objective/kl': 21.6, 'objective/entropy': 90.1, 'objective/scores': 0.4, 'episode': 4}\n"
    )
    diagnosis = read(line * 20)
    assert {(record.kl, record.entropy) for record in read.records} == {(None, None)}
    assert {(r.summed_kl, r.summed_entropy) for r in read.records} == {(21.6, 90.1)}
    assert "summed over the response" in " ".join(use.unit for use in diagnosis.keys)


def test_columns_can_be_named_by_hand(read):
    text = samples.csv(run(), header="t,goodness,H,L,eta")
    with pytest.raises(InputError, match="--column reward=KEY"):
        read(text)
    assert read(text, columns={"step": "t", "reward": "goodness"}).verdict == "collapsed"
    with pytest.raises(InputError, match=r"no numbers under `godness`.*goodness"):
        read(text, columns={"step": "t", "reward": "godness"})
    with pytest.raises(InputError, match="`rewrad` is not a signal"):
        read(text, columns={"rewrad": "goodness"})


def test_one_of_several_runs_can_be_chosen(read):
    text = samples.wandb_csv(run())
    assert "calm-sea-8" in read(text).notices[0]
    read(text, run="calm-sea-8")
    assert {record.reward for record in read.records} == {0.5}
    with pytest.raises(InputError, match="brisk-sun-7, calm-sea-8"):
        read(text, run="other")


def test_a_spreadsheet_may_use_decimal_commas_titles_and_the_newest_row_first(read):
    text = samples.csv(run()[::-1]).replace(",", ";").replace(".", ",")
    read("My run\n\n" + text)
    assert [record.reward for record in read.records] == [row["reward"] for row in run()]


def test_steps_that_start_again_each_epoch_are_added_up(read):
    rows = [f"{(r['step'] - 1) // 20},{(r['step'] - 1) % 20 + 1},{r['reward']}\n" for r in run()]
    assert read("epoch,step,reward\n" + "".join(rows)).trouble.onset_step == ONSET


def test_null_is_nan_in_verl_jsonl_but_padding_in_a_table(read):
    rows = healthy()
    rows[-1]["loss"] = None
    assert read(samples.verl_jsonl(rows)).trouble.rule == "non_finite"
    padded = (
        "step,reward,loss,eval_acc\n1,0.5,0.1,NaN\n1,NaN,NaN,0.4\n2,NaN,NaN,0.5\n3,0.5,0.1,NaN\n"
    )
    assert read(padded).verdict == "healthy"


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard_folders(tmp_path, new_style):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(tmp_path / "runs" / "one"))
    for tag in ("reward", "entropy"):
        for row in run():
            old = Summary(value=[Summary.Value(tag=f"train/{tag}", simple_value=row[tag])])
            summary = scalar_pb(f"train/{tag}", row[tag]) if new_style else old
            writer.add_event(Event(step=row["step"], summary=summary))
    writer.close()
    [path] = tmp_path.rglob("*tfevents*")
    path.write_bytes(path.read_bytes()[:-7])
    records = []
    diagnosis = diagnose(tmp_path, on_record=records.append)
    assert (diagnosis.format, diagnosis.trouble.onset_step) == ("tensorboard", ONSET)
    assert [r.reward for r in records] == pytest.approx([row["reward"] for row in run()])


def test_a_trl_output_folder_is_read_from_its_newest_checkpoint(tmp_path):
    for step in (9, 30, 60):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(
            samples.trainer_state(run(step))
        )
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.records, diagnosis.ended) == (60, "finished")
    assert diagnosis.checkpoint.path == str(tmp_path / "checkpoint-30")


@pytest.mark.parametrize(
    "content",
    ["", CHATTER, "name,age\nAda,36\n", "step,reward\n", "[]", "{}", bytes(range(256)) * 9,
     "step,loss\n1,0.5\n2,0.4\n", json.dumps({"log_history": []}), "x" * 3_000_000],
    ids=range(10),
)  # fmt: skip
def test_a_file_with_no_reward_names_the_formats(read, content):
    with pytest.raises(InputError, match=r"verl.*TRL.*OpenRLHF.*CSV.*TensorBoard"):
        read(content)


def test_json_that_passed_through_other_hands(read):
    lines = samples.verl_jsonl(run()).splitlines()
    assert read(f"[{','.join(lines)}]").records == 60
    assert read(f"```json\n{samples.trainer_state(run())}\n```\n").records == 60
    assert read(samples.trainer_state(run()).removesuffix("\n}") + ",\n}").ended == "finished"


def test_a_reward_that_is_no_number_is_skipped_aloud(read):
    diagnosis = read("step,reward\n1,0.5\n2,#DIV/0!\n3,\n4,０．５\n")
    assert [record.step for record in read.records] == [1, 4]
    assert "not numbers: 1, such as `#DIV/0!`" in diagnosis.notices[0]


def test_a_console_line_with_commas_is_no_header(read):
    listed = "INFO supports tasks: {'embed', 'reward', 'score'}. Defaulting to 'generate'.\n"
    assert read(f"{listed}sizes: 8, x, y, 2, 1\n{samples.trl_console(run())}").records == 60


def test_damaged_json_is_refused(read):
    with pytest.raises(InputError, match="damaged"):
        read(samples.trainer_state(run()).replace('"step": 30', '"step" 30'))


def test_a_torn_last_line_is_dropped_and_a_whole_one_is_kept(read):
    for write in (samples.verl_console, samples.csv, samples.verl_jsonl):
        text = write(healthy())
        assert read(text.rstrip("\n")).records == 60
        assert read(text[: -len(text) // 110]).records == 59
        assert not any(math.isnan(record.reward) for record in read.records)
