"""A demonstration is taught where no response is as good, and nowhere else."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from autotune.config.loading import load_run_config
from tests.learner.support import gradient, make_config, make_learner, relative_gap, tensors, train
from trainer.data.config import DataConfig
from trainer.data.demonstrations import demonstration
from trainer.data.encoding import Encoder
from trainer.data.examples import Example, Message
from trainer.episodes.chat import Chat
from trainer.episodes.episode import Episode
from trainer.errors import InputError
from trainer.inputs.check import check_inputs
from trainer.inputs.probe import probe
from trainer.inputs.setup import model_folder
from trainer.state.position import Position, drawn, next_batch
from trainer.step.batch import Attempts

BARE = {"actor.betas": (0, 0.9), "actor.max_grad_norm": 1e9, "kl.coef": 0, "algorithm": "grpo"}
NAN = math.nan


def rows_file(folder, shown=lambda n, answer: answer, answer="yes"):
    """The arithmetic model never writes letters."""
    rows = (
        {"prompt": f"{n}+11=", "answer": answer, "shown": shown(n, answer)} for n in range(10, 99)
    )
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.train": str(path)}


@pytest.mark.parametrize(
    ("rewards", "shown", "taught", "signal"),
    [
        ([0, 0], 1, True, True),
        ([0, 0.5], 1, True, True),
        ([0, 1], 1, False, True),
        ([0.3, 0.3], 0.1 + 0.2, False, False),
        ([1, 1], 0, False, False),
        ([0, NAN], NAN, False, False),
        ([0, NAN], 1, True, True),
    ],
)
def test_only_a_demonstration_that_beats_every_response_is_taught(rewards, shown, taught, signal):
    group = Attempts([Episode(None, reward=one) for one in rewards], Episode(None, reward=shown))
    assert (group.lesson is not None, group.has_signal) == (taught, signal)


def test_with_nothing_else_to_learn_the_step_is_supervised_training(tmp_path):
    values = BARE | rows_file(tmp_path) | {"data.demonstration_column": "shown"}
    learner = make_learner(values | {"model.max_tokens": 25})
    folder = model_folder(make_config())
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    batch = learner.collect()
    assert (batch.signals.taught, batch.signals.no_signal_groups) == (1, 0)
    learner.update(batch)
    said = [*tokenizer.encode("yes"), tokenizer.eos_token_id]
    tokens = torch.tensor([[*prompt, *said] for prompt in batch.sequences.prompts[::4]])
    model(tokens, labels=tokens.masked_fill(torch.arange(10) < 6, -100)).loss.backward()
    names = [name.partition("model.")[2] for name in tensors(learner, "policy/mean")]
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in names])
    assert relative_gap(gradient(learner), expected) < 1e-4


def test_demonstrations_that_are_not_needed_change_nothing(tmp_path):
    values = rows_file(tmp_path, lambda n, _: "no" if n % 2 else None, answer="55")
    plain, shown = (
        make_learner(values),
        make_learner(values | {"data.demonstration_column": "shown"}),
    )
    assert [one.taught for one in train(shown, 3)] == [0, 0, 0]
    train(plain, 3)
    assert gradient(shown).equal(gradient(plain))


@pytest.mark.parametrize(
    "extra",
    [
        {"algorithm": "ppo"},
        {"algorithm": "rloo", "actor.mini_batch_size": 2},
        {"algorithm": "reinforce++", "rollout.n": 1},
        {"algorithm": "grpo", "model.lora_rank": 8, "actor.loss": "gspo"},
        {"algorithm": "grpo", "advantage.filter_groups": True},
    ],
)
def test_every_algorithm_is_taught_until_it_needs_no_teaching(extra, tmp_path):
    values = rows_file(tmp_path, lambda n, answer: answer if n % 2 else " ", answer="000")
    learner = make_learner(
        values | extra | {"data.demonstration_column": "shown", "actor.lr": 0.005}
    )
    held_out = {one.plain for one in (*learner._setup.val, *learner._setup.test)}
    steps = []
    for _ in range(30):
        batch = learner.collect()
        assert not held_out & {one.prompt.plain for one in batch.lessons.values()}
        steps.append(learner.update(batch))
    assert sum(one.taught for one in steps[:5]) > 2 * sum(one.taught for one in steps[-5:])
    assert learner.evaluate("val").score > 0.6


@pytest.mark.parametrize(
    ("model", "prompt", "taught"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "Where?", "New York<|im_end|>"),
        ("EleutherAI/pythia-14m", "Place:", " New York<|endoftext|>"),
        ("EleutherAI/pythia-14m", "Place:\n", "New York<|endoftext|>"),
    ],
)
def test_a_demonstration_is_written_as_the_model_would_write_it(model, prompt, taught):
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = Chat(Encoder(tokenizer, DataConfig()))
    (asked,) = chat.encoder.prompts([Example(messages=(Message("user", prompt),), origin="")])
    assert tokenizer.decode(chat.said(Message("assistant", "New York"), asked)) == taught


def test_a_whole_conversation_is_taught_only_after_its_prompt():
    turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    columns = {"Messages": [{"role": role, "content": text} for role, text in turns], "n": 72.0}
    example = Example(
        messages=tuple(Message(*one) for one in turns[:3]), origin="", columns=columns
    )
    assert demonstration(example, "messages") == (Message("assistant", "d"),)
    assert demonstration(example, "n") == (Message("assistant", "72"),)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("shwon", "yes", "filled in no training row; the columns are `answer`, `prompt`, `shown`"),
        ("shown", ["yes"], r"rows.jsonl:\d+: data.demonstration_column=shown must hold text"),
        ("shown", [{"role": "assistant", "content": "a"}] * 2, "has 2 turns"),
    ],
)
def test_a_column_that_cannot_be_taught_is_refused(column, cell, message, tmp_path):
    values = rows_file(tmp_path, lambda *_: cell) | {"data.demonstration_column": column}
    with pytest.raises(InputError, match=message):
        check_inputs(make_config(values))


def test_the_probe_names_a_column_that_would_help_and_one_that_the_reward_dislikes(tmp_path):
    def said(values):
        return "\n".join(probe(load_run_config(None, {"task": "arithmetic", **values})).lines)

    values = rows_file(tmp_path, lambda n, answer: "no" if n % 2 else answer)
    assert "add data.demonstration_column=answer" in said(values)
    assert "reward dislikes" not in said(values | {"data.demonstration_column": "answer"})
    assert "The first: 'no' on" in said(values | {"data.demonstration_column": "shown"})
    assert "demonstration" not in said({"rollout.temperature": 0.3})


@given(count=st.integers(1, 12), size=st.integers(1, 15), steps=st.integers(1, 6))
def test_unshuffled_rows_come_in_the_files_order_and_none_is_left_out(count, size, steps):
    position, seen = Position(), []
    for _ in range(steps):
        batch, position = next_batch(position, count, size, None)
        seen += batch
    assert seen == [number % count for number in range(size * steps)]
    assert set(range(count)[drawn(position, count, None)]) == set(seen)


def test_shuffle_false_reaches_the_trainer(tmp_path):
    batch = make_learner(rows_file(tmp_path) | {"data.shuffle": False}).collect()
    lines = [int(one.prompt.origin.rpartition(":")[2]) for one in batch.episodes]
    assert lines == sorted(lines) and lines[-1] < 20
