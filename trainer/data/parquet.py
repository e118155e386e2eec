"""Writes examples in verl's Parquet schema, with further columns for stored responses."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from trainer.data.examples import Example, answer_text
from trainer.data.folders import new_folder
from trainer.data.splits import Splits

Columns = dict[str, list[object]]


def write_splits(splits: Splits, out: Path) -> list[str]:
    """Write train.parquet, val.parquet and test.parquet. Returns notices of what had to change."""
    parts = {"train": splits.train, "val": splits.val, "test": splits.test}
    # One table, cut in three, so that the files agree on every column's type.
    examples = [example for part in parts.values() for example in part]
    places = [(name, index) for name, part in parts.items() for index in range(len(part))]
    notices: list[str] = []
    table = pyarrow.table({**_verl_columns(examples, places, notices), **_stored_columns(examples)})
    with new_folder(out) as folder:
        start = 0
        for name, part in parts.items():
            pyarrow.parquet.write_table(table.slice(start, len(part)), folder / f"{name}.parquet")
            start += len(part)
    return notices


def _verl_columns(
    examples: Sequence[Example], places: Sequence[tuple[str, int]], notices: list[str]
) -> Columns:
    names = dict.fromkeys(name for example in examples for name in example.extra_info)
    extra = {name: [example.extra_info.get(name) for example in examples] for name in names}
    extra["split"] = [name for name, _ in places]
    extra.setdefault("index", [index for _, index in places])
    extra = {name: _of_one_type(values, name, notices) for name, values in extra.items()}
    truths = _truths([example.ground_truth for example in examples])
    prompts: list[object] = [[message.turn for message in one.messages] for one in examples]
    tools: list[object] = [example.tools or None for example in examples]
    return {
        "data_source": [example.data_source or "custom" for example in examples],
        "prompt": _of_one_type(prompts, "prompt", notices),
        **({"tools": tools} if any(tools) else {}),
        "ability": extra.pop("ability", [""] * len(examples)),
        "reward_model": [
            {"style": "model" if truth is None else "rule", "ground_truth": truth}
            for truth in _of_one_type(truths, "ground_truth", notices)
        ],
        "extra_info": [
            dict(zip(extra, row, strict=True)) for row in zip(*extra.values(), strict=True)
        ],
    }


def _truths(given: list[object]) -> list[object]:
    """Numbers become text, as verl's graders expect. One list makes lists of all."""
    texts = [answer_text(one) if isinstance(one, int | float) else one for one in given]
    if not any(isinstance(one, list) for one in texts):
        return texts
    lists = [one if one is None or isinstance(one, list) else [one] for one in texts]
    items = [item for one in lists for item in one or ()]
    if all(isinstance(item, str | int | float) for item in items) and len({*map(type, items)}) > 1:
        return [one and list(map(answer_text, one)) for one in lists]
    return list(lists)


def _stored_columns(examples: Sequence[Example]) -> Columns:
    stored = [example.stored for example in examples]
    columns: Columns = {}
    if any(stored):
        columns["responses"] = [[one.text for one in row] for row in stored]
        if any(one.score is not None for row in stored for one in row):
            columns["scores"] = [[one.score for one in row] for row in stored]
        if any(one.logprobs for row in stored for one in row):
            columns["logprobs"] = [[one.logprobs for one in row] for row in stored]
    return columns


def _of_one_type(values: list[object], name: str, notices: list[str]) -> list[object]:
    try:
        pyarrow.parquet.write_table(pyarrow.table({name: values}), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError):
        notices.append(f"Wrote `{name}` as JSON text, since its values fit no one Parquet type.")
        return [
            v if v is None or isinstance(v, str) else json.dumps(v, default=str) for v in values
        ]
    return values
