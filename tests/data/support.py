import json

from trainer.data.config import DataConfig
from trainer.data.examples import Example, Message
from trainer.data.sources import read_splits


def example(text, truth=None, **more):
    return Example(
        messages=(Message("user", text),), origin=f"<{text}>", ground_truth=truth, **more
    )


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, **settings):
    return read_splits(DataConfig(train=str(path), **settings))
