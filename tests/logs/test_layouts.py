"""Layouts beyond a record a line, and steps that make no sense."""

import json
import shlex

import pytest

from autotune.outside.doctor.advice import advise, resume_lines
from autotune.outside.logs.keys import KeyMap
from autotune.outside.logs.log_format import LoggedCheckpoint
from autotune.outside.logs.trainers import TRAINERS
from tests.logs import samples
from tests.logs.samples import ONSET, healthy, run
from trainer.errors import InputError


def column(read, name):
    return [(r.step, value) for r in read.records if (value := getattr(r, name)) is not None]


def test_nemo_counts_on_through_epochs_and_tells_validation_from_training(read):
    text = "▶ Starting validation at step 0...\n    • Accuracy: 0.2500\n"
    for epoch in (1, 2):
        text += f"\n{'=' * 25} Epoch {epoch}/3 {'=' * 25}\n"
        text += samples.nemo(healthy(10), total=10).replace(
            "Step 10/10 =========================\n",
            "Step 10/10 =========================\n    • Accuracy: 0.5000\n"
            f"    • Average response length: 9.0 tokens\nSaving checkpoint for step {epoch}0...\n",
        )
    diagnosis = read(text)
    assert column(read, "score") == [(0, 0.25), (10, 0.5), (20, 0.5)]
    assert column(read, "response_tokens") == [(step, 90.5) for step in range(1, 21)]
    assert (diagnosis.ended, diagnosis.checkpoint.step) == ("unknown", 20)


def test_slime_is_counted_in_rollouts_and_its_raw_reward_is_read(read):
    evaluation = "eval 2: {'eval/aime': 0.2, 'eval/aime-truncated_ratio': 0.9, 'eval/step': 2}\n"
    read(samples.slime(healthy(2)) + evaluation)
    assert column(read, "kl") == [(1, 0.01), (2, 0.01)]
    assert (read.records[-1].step, read.records[-1].named) == (2, {"score/aime": 0.2})


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_swift_gives_its_step_and_its_total_as_one(read, write):
    rows = [
        {
            "loss": 0.1,
            "reward": r["reward"],
            "epoch": 0.1,
            "global_step/max_steps": f"{5 * r['step']}/300",
        }
        for r in run()
    ]
    diagnosis = read("".join(f"{write(row)}\n" for row in rows))
    assert (diagnosis.first_step, diagnosis.last_step, diagnosis.ended) == (5, 300, "finished")
    assert "--resume_only_model true" in advise(diagnosis).resume


@pytest.mark.parametrize(
    "line",
    [
        "[synth100] {step:3}/100 | loss=-9.3 | reward={reward}",
        "STEP\u00a0{step} REWARD: {reward}",
        "[{step}/100] mean reward: {reward}",
        "Step {step} | format reward: 9 | total reward: {reward} | length reward: 7",
        "Epoch 1/2, batch {step}/100, avg_reward={reward}",
        "2026/01/02 10:00:00 iter {step}: reward tensor({reward})".replace("reward t", "reward=t"),
        "step {step} loss 0.1\nstep {step} reward {reward}",
    ],
)
def test_home_made_lines(read, line):
    read("".join(line.format(**row) + "\n" for row in healthy(20)))
    assert column(read, "reward") == [(row["step"], row["reward"]) for row in healthy(20)]


def test_a_home_made_validation_is_no_training_reward(read):
    read("step 1 reward=0.2\n[eval] step 1 reward=0.9\nstep 2 reward=0.3\nEval step 2: acc=0.8\n")
    assert column(read, "reward") == [(1, 0.2), (2, 0.3)]
    assert column(read, "score") == [(1, 0.9), (2, 0.8)]


@pytest.mark.parametrize(
    "text",
    ["**Step 1:**\nReward: 1.0\n", "Step 1/9\nreward: 1\nreward: 0\n", "sample 3/8 reward=1\n"],
)
def test_single_responses_are_no_records(read, text):
    with pytest.raises(InputError, match="no training metrics"):
        read(text * 9)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Step\tTraining Loss\treward\tkl", "{step}\tNo log\t{reward}\t0.1"),
        ("| step | reward |\n|---|---|", "| {step} | {reward} |"),
        ("    Step  Training Loss    reward", "0 {step:6}  {loss}  {reward}"),
    ],
)
def test_a_table_among_other_output(read, header, row):
    rows = "".join(row.format(**values) + "\n" for values in run())
    diagnosis = read("Loading the model\n" * 300 + f"{header}\n{rows}Saved.\n")
    assert (diagnosis.records, diagnosis.trouble.onset_step) == (60, ONSET)


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "outputs": outputs} for outputs in cells]})


def drawn(rows, keys=("step", "loss", "reward")):
    head = "".join(f"<th>{key.title()}</th>" for key in keys)
    body = "".join("<tr>\n" + "".join(f"<td>{r[k]}</td>\n" for k in keys) + "</tr>" for r in rows)
    bar = f"<progress value='{len(rows)}' max='60'></progress>"
    table = f'<table border="1"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>'
    return {"data": {"text/html": [bar, table]}}


def test_a_notebook_is_read_from_the_cell_that_trained_longest(read):
    text = notebook(
        [drawn(healthy(), keys=("step", "loss"))],
        [{"text": ["Step 1: the reward is 5\n"]}, drawn(run())],
        [{"text": samples.text(healthy(20))}, {"ename": "KeyboardInterrupt", "evalue": ""}],
    )
    diagnosis = read(text, "a.ipynb")
    assert (diagnosis.trouble.onset_step, diagnosis.ended) == (ONSET, "finished")
    assert "--run: cell-3" in diagnosis.notices[0]
    other = read(text, "a.ipynb", run="cell-3")
    assert (other.records, other.ended) == (20, "interrupted")
    with pytest.raises(InputError, match="notebook is damaged"):
        read(notebook([{"ename": "KeyError"}]), "a.ipynb")


def test_a_kaggle_log_that_is_still_open(read):
    lines = samples.verl_console(run()).splitlines(keepends=True)
    events = [json.dumps({"time": 1.5, "data": line, "stream_name": "stdout"}) for line in lines]
    diagnosis = read("[" + "\n,".join(events) + "\n,")
    assert (diagnosis.format, diagnosis.trouble.onset_step) == ("verl-console", ONSET)


def test_points_are_thousands_where_commas_are_decimals(read):
    rows = [
        f"{30 * r['step']:,};{r['reward']}\n".translate(str.maketrans(",.", ".,")) for r in run()
    ]
    assert read("step;reward\n" + "".join(rows)).trouble.onset_step == 30 * ONSET


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda n: n / 4, "a step is 0.25"),
        (lambda n: n * 37 % 61, "goes back"),
        (lambda n: 7, "is 7 in every record"),
        (lambda n: f"s{n}", "`s60`, which is no number"),
    ],
)
def test_steps_that_make_no_sense_are_refused(read, step, reason):
    with pytest.raises(InputError, match=f"steps make no sense.*{reason}.*--column step"):
        read("step,reward\n" + "".join(f"{step(r['step'])},{r['reward']}\n" for r in run()))


def test_every_validation_set_and_reward_component_has_its_name():
    signals = KeyMap().signals(
        {
            "val-core/openai/gsm8k/acc/mean@1": 0.75,
            "val-core/aime/reward/mean@32": 0.25,
            "val-core/aime/reward/best@32/mean": 0.9,
            "val-aux/aime/reward/std@32": 0.9,
            "rewards/format/mean": 0.1,
            "rewards/format/std": 0.2,
            "eval_rewards/format/mean": 0.3,
            "reward/max": 1,
        },
        step=5,
    )
    assert signals.named == {"score/openai/gsm8k": 0.75, "score/aime": 0.25, "reward/format": 0.1}
    assert signals.score == 0.5


def test_one_validation_set_can_be_chosen():
    keys = KeyMap({"score": "val/test_score/b"})
    signals = keys.signals({"val/test_score/a": 0.1, "val/test_score/b": 0.2}, 1)
    assert (signals.score, signals.named) == (0.2, {})


@pytest.mark.parametrize("end", ["},", ",}", ", },"])
@pytest.mark.parametrize("every", [1, 3])
def test_json_lines_may_have_trailing_commas(read, end, every):
    lines = (
        f'{{"step": {step}, "sizes": [1], "reward": {step / 10}{"}" if step % every else end}'
        for step in range(1, 10)
    )
    assert not read("\n".join(lines), "log.jsonl").notices
    assert column(read, "reward") == [(step, step / 10) for step in range(1, 10)]


def test_json_lines_that_cannot_be_read_are_named(read):
    lines = [json.dumps({"step": step, "reward": 0.5}) for step in range(1, 13)]
    lines[2] = lines[2][:14] + lines[2]
    diagnosis = read("\n".join([*lines, '{"step": 13, "rew']), "log.jsonl")
    assert diagnosis.notices == ["Skipped lines that are not valid JSON: 1, from line 3."]


@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)
def test_a_logged_path_stays_one_word_of_the_advice(trainer):
    lines = resume_lines(trainer.resume, LoggedCheckpoint(5, "/a b;c/global_step5"), new_lr=True)
    words = [word for line in lines for word in shlex.split(line)]
    assert all("/a b;c/" in word for word in words if ";" in word)
