import json

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cli.data import command as prepare_command
from tests.data.support import read, write_jsonl
from trainer.data.columns import to_example
from trainer.data.config import DataConfig
from trainer.data.examples import Message
from trainer.data.rows import DataRow
from trainer.data.sources import group_responses
from trainer.errors import InputError
from trainer.rewards.graders import Grader

VERL_ROW = {
    "data_source": "openai/gsm8k",
    "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "2"},
    "extra_info": {"split": "train", "index": 7},
}
HISTORY = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Any tips?\n\nAssistant:"


def one(tmp_path, row, **settings):
    return read(write_jsonl(tmp_path / "row.jsonl", [row]), **settings).train[0]


def texts(example):
    return [(response.text, response.score) for response in example.stored]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_verl_schema_also_as_pandas_writes_it_to_csv(tmp_path, suffix):
    path = tmp_path / f"verl.{suffix}"
    getattr(pandas.DataFrame([VERL_ROW]), f"to_{suffix}")(path)
    (found,) = read(path).train
    assert found.messages == (Message("system", "Be brief."), Message("user", "1+1?"))
    assert (found.ground_truth, found.data_source) == ("2", "openai/gsm8k")
    assert found.extra_info == {"ability": "math", "split": "train", "index": 7}


def test_columns_by_hand_win_and_the_rest_reaches_extra_info(tmp_path):
    row = {"prompt": "no", "Frage": "yes", "gold": 0, "testCases": [1]}
    found = one(tmp_path, row, prompt_column="frage", answer_column="gold")
    assert (found.plain, found.ground_truth) == ("yes", 0)
    assert found.extra_info == {"prompt": "no", "testCases": [1]}
    with pytest.raises(InputError, match=r"no column `missing`.*`Frage`"):
        one(tmp_path, row, answer_column="missing")


def test_text_that_looks_like_json_stays_text(tmp_path):
    found = one(tmp_path, {"prompt": '{"a": 1}', "response": "[1.5, 2]", "answer": "[1.5]"})
    assert (found.plain, found.ground_truth, texts(found)) == (
        '{"a": 1}',
        "[1.5]",
        [("[1.5, 2]", None)],
    )


def test_alpaca_and_sharegpt(tmp_path):
    alpaca = one(tmp_path, {"instruction": "Add.", "input": "1, 2", "output": "3"})
    assert (alpaca.plain, texts(alpaca)) == ("Add.\n\n1, 2", [("3", None)])
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    chat = one(tmp_path, {"conversations": turns, "reward": 2})
    assert (chat.messages, texts(chat)) == ((Message("user", "Hi"),), [("Hello", 2)])


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [("Sleep well.", "Sleep less."), ("Rest.\n\nAssistant: And eat.", "No."), ("Rest.", "")],
)
def test_hh_transcripts_are_cut_at_the_last_shared_turn(tmp_path, chosen, rejected):
    found = one(tmp_path, {"chosen": f"{HISTORY} {chosen}", "rejected": f"{HISTORY} {rejected}"})
    roles = [(message.role, message.content) for message in found.messages]
    assert roles == [("user", "Hi"), ("assistant", "Hello."), ("user", "Any tips?")]
    assert texts(found) == [(chosen, 1), (rejected, 0)]


def test_transcripts_without_a_shared_prompt_are_refused(tmp_path):
    row = {"chosen": "\n\nHuman: a\n\nAssistant: x", "rejected": "\n\nHuman: b\n\nAssistant: y"}
    with pytest.raises(InputError, match=r"jsonl:1: .* differ before"):
        one(tmp_path, row)


def test_pairs_of_message_lists_keep_their_scores(tmp_path):
    chosen, rejected = (
        [{"role": "user", "content": "q"}, {"role": "assistant", "content": t}] for t in "ab"
    )
    row = {
        "prompt": "q",
        "chosen": chosen,
        "rejected": rejected,
        "score_chosen": 8,
        "score_rejected": 3,
    }
    found = one(tmp_path, row)
    assert (found.plain, texts(found)) == ("q", [("a", 8), ("b", 3)])


def test_single_responses_to_one_prompt_form_a_group(tmp_path):
    rows = [
        {"prompt": p, "response": r, "score": s}
        for p, r, s in [("a", "x", 1), ("b", "y", 0), ("a", "z", 0)]
    ]
    grouped = group_responses(read(write_jsonl(tmp_path / "rows.jsonl", rows)).train)
    assert list(map(texts, grouped)) == [[("x", 1), ("z", 0)], [("y", 0)]]


def test_the_hubs_gsm8k_becomes_what_verl_makes_of_it(shared):
    rows = map(json.loads, (shared / "gsm8k" / "test.jsonl").read_text().splitlines())
    raw = [to_example(DataRow("openai/gsm8k:main@test, row 1", row), DataConfig()) for row in rows]
    assert len(raw) == 1319
    assert [(e.messages, e.ground_truth, e.data_source) for e in raw] == [
        (e.messages, e.ground_truth, e.data_source)
        for e in read(shared / "gsm8k" / "test.parquet").train
    ]
    assert [e.key for e in raw] == [e.key for e in read(shared / "gsm8k" / "test.jsonl").train]


def test_a_question_in_gsm8ks_style_gains_no_words_and_needs_no_marker(tmp_path):
    found = one(tmp_path, {"question": "Wie viele Äpfel?", "answer": "Also 72.\n#### 72"})
    assert (found.plain, found.ground_truth) == ("Wie viele Äpfel?", "72")
    assert [one.score for one in Grader("auto")([found] * 2, ["Es sind 72.", "Nur 7."])] == [1, 0]
    assert one(tmp_path, {"question": "?", "answer": "Also\n#### 3,5"}).ground_truth == "3,5"


@pytest.mark.parametrize("blank", [None, "", " ", float("nan")])
def test_a_blank_column_hides_no_filled_one(tmp_path, blank):
    filled = {"question": "q", "Solution": "4", "output": "[4]", "system_prompt": "s", "reward": 2}
    names = "prompt answer solution responses response chosen rejected system score reward_model"
    found = one(tmp_path, filled | dict.fromkeys(names.split(), blank))
    assert found.messages == (Message("system", "s"), Message("user", "q"))
    assert (found.ground_truth, texts(found)) == ("4", [("[4]", 2)])


@pytest.mark.parametrize(
    ("column", "more", "prefilled", "stored"),
    [
        ("prompt", {}, True, []),
        ("prompt", {"response": " 4", "score": 1}, True, [(" 4", 1)]),
        ("prompt", {"score": 1}, False, [("It is", 1)]),
        ("messages", {}, False, [("It is", None)]),
    ],
)
def test_the_assistants_last_message_is_a_prefill_or_a_response(
    tmp_path, column, more, prefilled, stored
):
    turns = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is"}]
    found = one(tmp_path, {column: turns, **more})
    assert found.plain == ("User: 2+2?\n\nAssistant: It is" if prefilled else "2+2?")
    assert (texts(found), found.key) == (stored, "2+2?")


PREPARED = {
    "hh": lambda n: {
        "chosen": f"\n\nHuman: {n}?\n\nAssistant: a",
        "rejected": f"\n\nHuman: {n}?\n\nAssistant: b",
    },
    "gsm8k": lambda n: {"question": f"{n}?", "answer": f"So.\n#### 1,{n:03}"},
    "stored": lambda n: {
        "prompt": f"{n // 2}?",
        "responses": ["a"],
        "scores": [n],
        "logprobs": [[-1.0, -0.5]],
    },
    "mixed": lambda n: {"prompt": f"{n}?", "answer": "x", "note": n if n % 2 else "even"},
}


@pytest.mark.parametrize("kind", PREPARED)
def test_prepare_keeps_every_row_and_reads_back_the_same(tmp_path, kind):
    source = write_jsonl(tmp_path / "in.jsonl", map(PREPARED[kind], range(40)))
    prepare_command(str(source), tmp_path / "out")
    found = read(tmp_path / "out")

    def content(examples):
        return sorted(repr((e.messages, e.ground_truth, e.stored)) for e in examples)

    assert content([*found.train, *found.val, *found.test]) == content(read(source).train)
    assert len(found.val) == len(found.test) == 6
    columns = set(pandas.read_parquet(tmp_path / "out" / "val.parquet"))
    assert columns >= {*VERL_ROW, *(["responses", "scores"] if kind == "hh" else [])}


def test_prepare_overwrites_nothing(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", map(PREPARED["gsm8k"], range(9)))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "train.parquet").write_text("mine")
    with pytest.raises(InputError, match="already"):
        prepare_command(str(source), tmp_path / "out")
    assert (tmp_path / "out" / "train.parquet").read_text() == "mine"


def through_pandas(folder, rows):
    """Lists come back from Parquet as NumPy arrays, which are printed without commas."""
    pandas.DataFrame(rows).to_parquet(folder / "rows.parquet")
    pandas.read_parquet(folder / "rows.parquet").to_csv(folder / "rows.csv", index=False)
    return [
        [(e.messages, e.ground_truth, e.stored, e.chat) for e in read(folder / name).train]
        for name in ("rows.parquet", "rows.csv")
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [VERL_ROW],
        [{**VERL_ROW, "reward_model": {"style": "rule", "ground_truth": ["2", "two"]}}],
        [{"prompt": "a", "answer": ["it's", 'say "b"']}, {"prompt": "b", "answer": ["it's"]}],
        [{"prompt": "a", "answer": [1]}, {"prompt": "b", "answer": [1, -20]}],
        [{"prompt": "a", "answers": [0.5]}],
        [
            {
                "prompt": "a",
                "responses": ["x", "y"],
                "scores": [1, 0.5],
                "logprobs": [[-1.0], [-2, -0.5]],
            }
        ],
    ],
)
def test_lists_that_pandas_took_from_parquet_to_csv(tmp_path, rows):
    from_parquet, from_csv = through_pandas(tmp_path, rows)
    assert from_csv == from_parquet


@given(st.lists(st.text("a'\"\\\n[]{}, é", min_size=1).map("x{}x".format), min_size=2, max_size=9))
def test_any_texts_survive_pandas(tmp_path_factory, texts):
    row = {"prompt": [{"role": "user", "content": text} for text in texts], "answer": texts}
    from_parquet, from_csv = through_pandas(tmp_path_factory.mktemp("lists"), [row])
    assert from_csv == from_parquet


def test_an_interval_in_a_table_stays_text(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt,answer\na,"[1, 2]"\nb,"[""x""]"\n')
    assert [one.ground_truth for one in read(tmp_path / "rows.csv").train] == ["[1, 2]", '["x"]']


@pytest.mark.parametrize("other", [0.5, 7, "seven", [1.0, 2.5]])
def test_prepared_floats_match_what_the_raw_ones_match(tmp_path, other):
    rows = [{"prompt": f"{n}?", "answer": float(n)} for n in range(20)]
    source = write_jsonl(tmp_path / "in.jsonl", [*rows, {"prompt": "other", "answer": other}])
    prepare_command(str(source), tmp_path / "out")
    numbers = [one for one in read(tmp_path / "out").train if one.plain != "other"]
    assert set(Grader("exact")(numbers, [one.plain[:-1] for one in numbers])) == {1}
