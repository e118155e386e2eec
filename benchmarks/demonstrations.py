"""RL alone, supervised training alone and both, into reports/demonstrations.json. It resumes."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from autotune.process.telemetry import switch_off_telemetry
from benchmarks.kinds import gold, open_half, sealed_half
from benchmarks.kinds.kind import Kind, Task, size
from benchmarks.kinds.runs import outcome, remembered

REPORT = Path(__file__).parents[1] / "reports" / "demonstrations.json"
_SEEDS, _GRID_SEED, _BATCH, _IGNORED = range(3), 99, 16, -100


def _shown(make: Callable[[], Task], every: int = 1) -> Callable[[], Task]:
    """The task at 60 steps of 8 × 8 responses, with the answer of every nth row in `shown`."""

    @cache
    def task() -> Task:
        base = make()
        train = Path(base.values["data.train"])
        rows = map(json.loads, train.read_text().splitlines())
        rows = [row | {"shown": None if n % every else row["answer"]} for n, row in enumerate(rows)]
        path = train.with_name(f"shown-{every}.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return replace(base, values={**base.values, **size(60, 8, 8), "data.train": str(path)})

    return task


KINDS = (
    Kind("intent", _shown(open_half.intent), 1e-4),
    Kind("places", _shown(open_half.places), 1e-4),
    Kind("inflect", _shown(open_half.inflect), 1e-4),
    Kind("find_number", _shown(sealed_half.find_number), 1e-3),
    Kind("rare_prize", _shown(open_half.rare_prize), 1e-3, public=False),
    Kind("places_tenth", _shown(open_half.places, every=10), 1e-4),
    Kind("copy_opening", _shown(sealed_half.copy_opening), 1e-4),
)


def supervised(task: Task, lr: float, seconds: float, seed: int) -> float:
    """A plain loop over the demonstrations, whose learning rate falls to zero with the time."""
    began, rng = time.process_time(), random.Random(seed)
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    model = trained = AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
    if rank := task.values.get("model.lora_rank"):
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        trained = get_peft_model(model, lora)
    space, pairs = " " * (model.config.model_type == "gpt_neox"), []
    for row in map(json.loads, Path(task.values["data.train"]).read_text().splitlines()):
        if row["shown"]:
            asked = tokenizer.encode(row["prompt"])
            said = [*tokenizer.encode(space + row["shown"]), tokenizer.eos_token_id]
            said = said[: task.response_tokens]
            pairs.append(torch.tensor([asked + said, [_IGNORED] * len(asked) + said]).T)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)
    while (spent := (time.process_time() - began) / seconds) < 1:
        tokens, labels = pad_sequence(rng.sample(pairs, _BATCH), True, _IGNORED).unbind(2)
        hidden = model.base_model(tokens.clamp(min=0)).last_hidden_state[:, :-1]
        counted = labels[:, 1:] != _IGNORED
        logits = model.get_output_embeddings()(hidden[counted])
        cross_entropy(logits, labels[:, 1:][counted]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = lr * min(20 * spent, 1 - spent)
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        (trained.merge_and_unload() if rank else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return task.gold(task.questions, gold.respond(folder, task.questions, task.response_tokens))


def _supervised_arm(kind: Kind, seconds: float) -> tuple[float, list[float]]:
    def run(lr: float, seed: int) -> float:
        name = f"supervised/{kind.name}-{seed}-{lr:.0e}"
        return remembered(name, lambda: supervised(kind.task(), lr, seconds, seed))

    grid = (kind.middle_lr / 3, kind.middle_lr, kind.middle_lr * 3)
    best = max(grid, key=lambda lr: run(lr, _GRID_SEED))
    return best, [run(best, seed) for seed in _SEEDS]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.demonstrations", description=__doc__
    )
    parser.add_argument("--design", default="current", help="the name to keep our runs under")
    design = f"demonstrations-{parser.parse_args().design}"
    switch_off_telemetry()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    report = {}
    for kind in KINDS:
        both = [outcome(kind, s, {"data.demonstration_column": "shown"}, design) for s in _SEEDS]
        alone = [outcome(kind, s, {"reward.allow_constant": True}, design) for s in _SEEDS]
        seconds = fmean(run.cpu_seconds for run in both)
        lr, taught = _supervised_arm(kind, seconds)
        report[kind.name] = {
            "start": both[0].start,
            "rl": [run.gold for run in alone],
            "supervised": taught,
            "both": [run.gold for run in both],
            "supervised_lr": lr,
            "cpu_seconds": seconds,
            "rl_cpu_seconds": fmean(run.cpu_seconds for run in alone),
            "rolled_back": sum(run.rolled_back for run in both),
        }
        print(kind.name, json.dumps(report[kind.name]), flush=True)
    REPORT.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
