import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import autotune
from autotune.store.run_folder import RunFolder
from tests.cli.test_train_command import run
from tests.episodes.test_learning import DIGITS
from trainer.state.position import Stream, held_out_uniforms, uniforms
from trainer.tasks.arithmetic_model import model_folder

SMALL = {"task": "arithmetic", "algorithm": "grpo", "steps": 12, "eval.prompts": 64, "tracking": []}
SUMS = {"reward.grader": "exact", "rollout.max_response_tokens": 4}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    lora = {"model.lora_rank": 8, "actor.lr": 5e-3}
    return {
        name: autotune.train(SMALL | more, out=folder / name, progress=False)
        for name, more in (("full", {}), ("lora", lora))
    }


@pytest.fixture
def sums(tmp_path):
    """Some twice, since every row counts."""
    rows = [
        {"prompt": f"{a}+{b}=", "answer": str(a + b)}
        for a in range(10, 99, 9)
        for b in range(10, 99, 7)
    ]
    (path := tmp_path / "sums.jsonl").write_text(
        "".join(json.dumps(r) + "\n" for r in rows + rows[:5])
    )
    return SUMS | {"data.test": str(path)}


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_run_gets_its_own_test_score(runs, name):
    result = autotune.evaluate(runs[name].path, against=model_folder())
    assert (result.prompts, result.score) == (64, pytest.approx(runs[name].test_score))
    assert result.against.other.score == pytest.approx(runs[name].initial_test_score)
    assert not result.notices


def test_greedy_responses_are_those_of_plain_transformers(sums, tmp_path):
    values = sums | {"data.batch_size": 5}
    result = autotune.evaluate(model_folder(), values, out=tmp_path / "rows.jsonl")
    rows = lines(tmp_path / "rows.jsonl")
    model, tokenizer = (
        k.from_pretrained(model_folder()) for k in (AutoModelForCausalLM, AutoTokenizer)
    )
    asked = torch.tensor(tokenizer([row["prompt"] for row in rows]).input_ids)
    made = model.generate(asked, do_sample=False, max_new_tokens=4)[:, asked.shape[1] :]
    texts = tokenizer.batch_decode(made, skip_special_tokens=True)
    assert [row["greedy"]["response"] for row in rows] == texts and result.prompts == 135
    right = [text == str(eval(row["prompt"][:-1])) for text, row in zip(texts, rows, strict=True)]
    assert result.greedy_score == pytest.approx(np.mean(right))
    assert result.greedy_score_error == pytest.approx(np.std(right, ddof=1) / len(right) ** 0.5)
    assert result.score == pytest.approx(np.mean([row["reward"] for row in rows]))
    assert autotune.evaluate(model_folder(), sums) == result


def test_an_adapter_is_compared_row_by_row(runs, sums, tmp_path):
    out, adapter = tmp_path / "rows.jsonl", runs["lora"].path / "model"
    result = autotune.evaluate(adapter, sums | {"eval.n": 4}, against=model_folder(), out=out)
    rows, found = lines(out), result.against
    gaps = [row["greedy"]["reward"] - row["against"]["greedy"]["reward"] for row in rows]
    assert (found.fixed, found.broken) == (gaps.count(1), gaps.count(-1))
    assert found.difference == pytest.approx(result.score - found.other.score)
    assert found.outcome == "better" and len(rows[0]["more_samples"]) == 3
    assert result.named["pass@4"] > result.named["pass@1"] == pytest.approx(result.score)


def test_rows_that_the_model_was_trained_on_are_pointed_out(runs):
    seen = RunFolder(runs["lora"].path).read_rollouts()[0].prompt
    values = SUMS | {"data.test": [{"prompt": one, "answer": "1"} for one in (seen, "1+1=")]}
    result = autotune.evaluate(runs["lora"].path / "model", values, against=model_folder())
    assert "It was trained on 1 of" in result.notices[0] and not result.against.other.notices


def test_the_command_prints_words_or_json_and_keeps_a_foreign_file(runs, tmp_path):
    arguments = ["eval", str(runs["full"].path), "eval.n=2", "--against", str(runs["lora"].path)]
    (tmp_path / "mine.jsonl").write_text("{}\n")
    refused = run(*arguments, "-o", "mine.jsonl", cwd=tmp_path)
    assert refused.returncode == 2 and (tmp_path / "mine.jsonl").read_text() == "{}\n"
    said = run(*arguments, "-o", "rows.jsonl", cwd=tmp_path)
    assert all(word in said.stdout for word in ("Greedy", "pass@2", "Fixed", "standard error"))
    figures = json.loads(run(*arguments, "-o", "rows.jsonl", "--json", cwd=tmp_path).stdout)
    assert {"prompts", "score", "score_error", "greedy_score"} <= figures.keys()
    assert len(lines(tmp_path / "rows.jsonl")) == figures["prompts"] == 64


def test_episodes_are_scored_and_written_whole(sums, tmp_path):
    values = {"data.test": sums["data.test"], **DIGITS}
    result = autotune.evaluate(model_folder(), values, out=tmp_path / "rows.jsonl")
    assert result.score > autotune.evaluate(model_folder(), sums).score
    assert max(len(row["messages"]) for row in lines(tmp_path / "rows.jsonl")) == 7


def test_rows_come_from_python_too():
    rows = [{"prompt": "11+11=", "answer": "22"}]
    result = autotune.evaluate(model_folder(), SUMS | {"data.test": rows})
    assert result.prompts == 1


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        (None, SUMS, "no prompts: set data.test"),
        ("./absent", SUMS, "does not exist"),
        (None, {"data.test": [{"prompt": "1+1="}]}, "no reward"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, values, message):
    with pytest.raises(autotune.InputError, match=message):
        autotune.evaluate(model or model_folder(), values)


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 5), st.data())
def test_held_out_numbers_do_not_depend_on_how_the_rows_are_divided(prompts, n, tokens, data):
    start = data.draw(st.integers(0, prompts - 1))
    whole = uniforms(n * prompts, tokens, Stream.EVALUATION, True).view(n, prompts, tokens)
    part = held_out_uniforms(range(start, prompts), prompts, n, tokens, True)
    assert part.equal(whole.transpose(0, 1)[start:].reshape(-1, tokens))
