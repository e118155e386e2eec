"""What the model reads and what the reward reads, under the chat templates of real models."""

import json
import re
import shutil
from functools import cache
from importlib.resources import files
from types import SimpleNamespace

import pandas
import pytest
from tokenizers import processors
from transformers import AutoTokenizer
from trl import GRPOTrainer, apply_chat_template

from autotune.cli.data import command as prepare_command
from autotune.config.loading import load_run_config
from tests.data.support import example, read, write_jsonl
from trainer.data.config import DataConfig
from trainer.data.encoding import Encoder
from trainer.episodes.episode import Turn
from trainer.errors import InputError
from trainer.inputs.setup import prepare
from trainer.rewards.classifier_input import ClassifierInput
from trainer.rollout.stops import StopStrings
from trainer.tasks.arithmetic_model import model_folder

TURN_ENDS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
    "gptoss": "<|return|>",
}
WITH_TOOLS = ("qwen2_5", "qwen3", "llama3_1", "gptoss")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    schema = {"name": name, "description": "Finds it.", "parameters": parameters}
    return {"type": "function", "function": schema}


def tool_row(name, argument, content=""):
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "Köln"}}}
    turns = [said("assistant", content, tool_calls=[call]), said("tool", "here", name=name)]
    return {"prompt": [ASKED, *turns], "tools": [tool(name, argument)]}


ASKED = said("user", "Wie groß ist 2+2?")
CONVERSATIONS = {
    "one turn": [ASKED],
    "system": [said("system", "Be brief."), ASKED],
    "history": [ASKED, said("assistant", "5"), said("user", "Sure?")],
}


@cache
def tokenizer_of(family):
    """A base model's: it adds a start token, and its end-of-text is not the end of a turn."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    marks = sorted({*re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", template), "</think>"})
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": marks})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = template
    return tokenizer


def ours(path, family, **settings):
    encoder = Encoder(tokenizer_of(family), DataConfig(max_prompt_tokens=9999, **settings))
    return [list(prompt.tokens) for prompt in encoder.prompts(read(path).train)]


def trls(row, family, **arguments):
    trainer = SimpleNamespace(
        processing_class=tokenizer_of(family),
        tools=row.get("tools"),
        chat_template=None,
        chat_template_kwargs=arguments,
        environment_factories=None,
        _is_vlm=False,
    )
    return GRPOTrainer._tokenize_prompts(trainer, [row["prompt"]])[0][0]


@pytest.mark.parametrize("family", TURN_ENDS)
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False}])
def test_conversations_have_trls_ids(tmp_path, family, arguments):
    rows = [{"prompt": turns} for turns in CONVERSATIONS.values()]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    expected = [trls(row, family, **arguments) for row in rows]
    assert ours(path, family, chat_template_kwargs=arguments) == expected


@pytest.mark.parametrize("text", ["The sky is ", "\n\nHuman: Hi\n\nAssistant: Well,"])
def test_bare_text_has_trls_ids(tmp_path, text):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text}])
    assert ours(path, "qwen3", chat_template=False) == [trls({"prompt": text}, "qwen3")]


@pytest.mark.parametrize("family", TURN_ENDS)
@pytest.mark.parametrize("saved", ["jsonl", "csv", "in a message"])
def test_text_that_has_its_template_has_trls_ids_but_one_start_token(tmp_path, family, saved):
    tokenizer = tokenizer_of(family)
    whole = [
        apply_chat_template({"prompt": turns}, tokenizer)["prompt"]
        for turns in CONVERSATIONS.values()
    ]
    texts = [*whole, whole[0] + "Let me see.", whole[0].removeprefix("<s>")]
    rows = [{"prompt": [said("user", text)] if saved == "in a message" else text} for text in texts]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    if saved == "csv":
        pandas.DataFrame(rows).to_csv(path := tmp_path / "rows.csv", index=False)
    expected = [trls({"prompt": text.removeprefix("<s>")}, family) for text in texts]
    assert ours(path, family) == expected
    with pytest.raises(InputError, match="already has its chat template"):
        ours(path, family, system_prompt="Be kind.")


def test_a_question_about_a_special_token_is_still_a_question(tmp_path):
    question = "What does <|im_start|> or <|im_end|> mean?"
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": question}])
    assert ours(path, "qwen3") == [trls({"prompt": [said("user", question)]}, "qwen3")]


@pytest.mark.parametrize("family", TURN_ENDS)
def test_a_prefill_is_continued_as_by_trls_own_templating(tmp_path, family):
    row, tokenizer = {"prompt": [ASKED, said("assistant", "Es ist")]}, tokenizer_of(family)
    text = apply_chat_template(row, tokenizer)["prompt"]
    assert text.endswith("Es ist")
    path = write_jsonl(tmp_path / "rows.jsonl", [row])
    assert ours(path, family) == [tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("family", WITH_TOOLS)
@pytest.mark.parametrize("saved", ["jsonl", "parquet", "csv", "prepared"])
def test_tools_and_their_calls_have_trls_ids(tmp_path, family, saved):
    rows = [tool_row(f"find{n}", f"place{n}") for n in range(4)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    if saved == "prepared":
        prepare_command(str(path), tmp_path / "out")
        path = tmp_path / "out" / "*.parquet"
    elif saved != "jsonl":
        path = tmp_path / f"rows.{saved}"
        getattr(pandas.DataFrame(rows), f"to_{saved}")(path, index=False)
    assert sorted(ours(path, family)) == sorted(trls(row, family) for row in rows)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_call_whose_content_is_null_has_trls_ids(tmp_path, family):
    row = tool_row("find", "place", content=None)
    assert ours(write_jsonl(tmp_path / "rows.jsonl", [row]), family) == [trls(row, family)]


def test_tools_that_the_template_ignores_are_described_in_the_prompt(tmp_path):
    rows = read(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "tools": [tool("f", "x")]}]))
    for family, ignored in (("qwen3", False), ("gemma3", True)):
        encoder = Encoder(tokenizer_of(family), DataConfig(max_prompt_tokens=9999))
        (prompt,) = encoder.prompts(rows.train)
        assert '"name": "f"' in prompt.text and ("You can use these" in prompt.text) == ignored


@pytest.mark.parametrize("family", TURN_ENDS)
def test_the_end_of_a_turn_ends_a_response(family):
    tokenizer = tokenizer_of(family)
    ends = [tokenizer.convert_tokens_to_ids(TURN_ENDS[family]), tokenizer.eos_token_id]
    assert list(Encoder(tokenizer, DataConfig()).stop_tokens) == ends
    assert list(Encoder(tokenizer, DataConfig(chat_template=False)).stop_tokens) == ends[::-1]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    shutil.copytree(model_folder(), folder / "model")
    tokenizer = tokenizer_of("qwen3")
    tokenizer.save_pretrained(folder / "model")
    ends = {"eos_token_id": tokenizer.encode(".", add_special_tokens=False)}
    (folder / "model" / "generation_config.json").write_text(json.dumps(ends))
    rows = [{"prompt": str(n), "response": "a</think>b", "answer": "b"} for n in range(9)]
    data = write_jsonl(folder / "rows.jsonl", rows)
    overrides = [f"model.path={folder / 'model'}", f"data.train={data}", "reward.grader=exact"]
    return prepare(load_run_config(None, [*overrides, "rollout.engine=replay"]))


def test_a_stored_response_closes_its_turn_and_the_reward_reads_all_but_that(setup):
    (stored,) = setup.train[0].stored
    assert setup.tokenizer.decode(stored.tokens) == "a</think>b<|im_end|>"
    assert stored.ended
    assert setup.decode([stored.tokens, stored.tokens[:2]]) == ["a</think>b", "a</think>"]
    assert setup.decode([setup.tokenizer.encode("Yes.", add_special_tokens=False)]) == ["Yes."]


def test_a_stop_string_may_be_a_special_token(setup):
    tokens = setup.train[0].stored[0].tokens
    (cut,) = StopStrings(("</think>",), setup.decode).cut([Turn.given(tokens, ended=False)])
    assert (setup.decode([cut.tokens]), cut.ended) == (["a</think>"], True)


def test_a_reward_model_reads_one_conversation_however_the_prompt_came(tmp_path):
    tokenizer = tokenizer_of("qwen2_5")
    reader = ClassifierInput(tokenizer, 999)
    begun = [ASKED, said("assistant", "Es ist")]
    rows = [{"prompt": begun}, apply_chat_template({"prompt": begun}, tokenizer)]
    texts = {reader.text(one, " 4") for one in read(write_jsonl(tmp_path / "r.jsonl", rows)).train}
    assert texts == {reader.text(example(ASKED["content"]), "Es ist 4")}
