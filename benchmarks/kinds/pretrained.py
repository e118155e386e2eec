"""Tasks for `pythia-14m`, with its vocabulary cut down so that a run takes seconds.

Nine tenths of that model are its two tables of 50,000 tokens. The commonest tokens are kept, with
all that the task's text needs, so that text is tokenized and predicted as before.
"""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.kinds.kind import WORK, Gold, Question, Task, data_files, split
from trainer.step.general_text import SENTENCES

PYTHIA = "EleutherAI/pythia-14m"
_COMMONEST = 2000


def pretrained_task(
    name: str,
    questions: Sequence[Question],
    gold: Gold,
    values: Mapping[str, object],
    also: Sequence[str] = (),
) -> Task:
    """`also` is further text whose tokens the model keeps."""
    folder = WORK / "models" / name
    if not folder.exists():
        texts = [f"{question.prompt} {question.answer}\n" for question in questions]
        _cut_down([*texts, *also, *SENTENCES], partial := folder.with_suffix(".partial"))
        shutil.move(partial, folder)
    asked, given = split(questions)
    settings = {"model.path": str(folder), **data_files(name, **given), **values}
    return Task(settings, str(folder), asked, values["rollout.max_response_tokens"], gold)


def _cut_down(texts: Iterable[str], folder: Path) -> None:
    whole = AutoTokenizer.from_pretrained(PYTHIA)
    spec = json.loads(whole.backend_tokenizer.to_str())
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    kept = {token for token, number in vocab.items() if number < _COMMONEST}
    kept |= {token for text in texts for token in whole.tokenize(text)} & vocab.keys()
    for left, right in reversed(merges):  # A token needs those that it is merged from.
        if left + right in kept:
            kept |= {left, right}
    order = sorted(kept, key=vocab.__getitem__)
    spec["model"]["vocab"] = {token: number for number, token in enumerate(order)}
    spec["model"]["merges"] = [pair for pair in merges if {*pair, "".join(pair)} <= kept]
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        eos_token=whole.eos_token,
        pad_token=whole.eos_token,
    )
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    rows = [vocab[token] for token in order]
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight = torch.nn.Parameter(table.weight.detach()[rows])
    model.config.vocab_size = len(rows)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
