"""A random chat model with a real tokenizer, which is made to say given turns."""

import json
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from autotune.config.loading import load_run_config
from trainer.inputs.check import check_inputs
from trainer.inputs.setup import prepare
from trainer.learner import LocalLearner

WORLDS = Path(__file__).with_name("worlds.py")
END = "<|im_end|>"


def named(*names):
    return [f"{WORLDS}:{name}" for name in names]


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_chat_model(folder, template):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = template or tokenizer.chat_template
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_rows(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def learner_for(model, folder, values, rows=None):
    rows = rows or [{"prompt": f"Question {n}.", "answer": "12", "target": n} for n in range(20)]
    data = {"data.train": write_rows(folder, rows)} if rows != "none" else {}
    config = load_run_config(None, {"model.path": model, **data, **values})
    check_inputs(config)
    return LocalLearner(config, prepare(config))


def perform(learner, *scripts):
    """An episode for each list of turns, all on the first training prompt."""
    setup = learner._setup
    tokens = [[setup.tokenizer.encode(turn) for turn in script] for script in scripts]
    return learner.rollouts.perform([setup.train[0]] * len(scripts), tokens)


def read(learner, episode):
    """All that the model read after its prompt."""
    return learner._setup.tokenizer.decode(episode.context[len(episode.prompt.tokens) :])
