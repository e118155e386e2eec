"""The README.md of an exported model, which may be published.

Of all that the user wrote, it shows only numbers, our own choices and names on the hub.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from huggingface_hub import ModelCardData

from autotune.config import keys
from autotune.config.loading import flatten, resolve
from autotune.config.run_config import RunConfig
from autotune.report.text import figure
from autotune.store.run_records import RunResult
from trainer.algorithms.registry import in_file
from trainer.data.hub import hub_origin, is_hub_name
from trainer.data.sources import listed
from trainer.section import Is

_ALWAYS = ("algorithm", "actor.lr", "kl.coef", "data.batch_size", "rollout.n", "seed")
_QUANTIZED = (
    "It was trained on a base rounded to `{0}` by bitsandbytes. The merged model holds those "
    "rounded weights, so load it as it is. The adapter belongs on a base that is loaded in `{0}`."
)


def model_card(
    config: RunConfig, result: RunResult | None, local: Collection[str], *, adapter: bool
) -> str:
    """`local` has the keys that name files. Without `result`, the model is a checkpoint's."""
    path = config.model.path or ""
    named = path if is_hub_name(path) and "model.path" not in local else None
    base, _ = hub_origin(Path(path)) or (named, None)
    sources = [re.split("[:@]", one)[0] for one in listed(config.data.train)]
    metadata = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if adapter else "finetune"),
        datasets=None if "data.train" in local else [*filter(is_hub_name, sources)] or None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["autotune", "reinforcement-learning"],
    )
    start = f"`{base}`" if base else "a local model"
    blocks = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {'A LoRA adapter' if adapter else 'A model'} trained from {start}",
        "autotune trained it by reinforcement learning.",
        config.model.quantization and _QUANTIZED.format(config.model.quantization),
        "## Scores",
        _scores(result) if result else "It comes from a checkpoint, and has not been scored.",
        "## Settings",
        "The others have autotune's defaults, or do not affect what is learned.",
        "\n".join(["| Key | Value |", "|---|---|", *_settings(config)]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _scores(result: RunResult) -> str:
    rows = {
        "Validation": (result.initial_score, result.score, result.score_error),
        "Test": (result.initial_test_score, result.test_score, result.test_score_error),
    }
    lines = [
        f"This is the model of step {result.returned_step} of {result.steps}, as validation chose. "
        f"The watchdog judged it {'healthy' if result.healthy else '**not healthy**'}, and its "
        f"gain is {'beyond' if result.learned else '**not** clearly beyond'} noise.\n",
        "| Mean reward on held-out prompts | At the start | This model | Standard error |",
        "|---|---|---|---|",
    ]
    return "\n".join(
        lines + [" | ".join([f"| {k}", *map(figure, v)]) + " |" for k, v in rows.items()]
    )


def _settings(config: RunConfig) -> Iterator[str]:
    defaults, flat = flatten(resolve({})), flatten(config)
    changed = [key for key in flat if key in _ALWAYS or flat[key] != defaults.get(key)]
    for key in dict.fromkeys(keys.open_parent(key) or key for key in changed):
        if key != "model.path" and not keys.marked(key, Is.FREE_ON_RESUME):
            value, choices = flat.get(key, "?"), str(keys.fields()[key].annotation)
            ours = key == "task" or (keys.marked(key, Is.CODE) and not in_file(str(value)))
            plain = ours or repr(value) in choices or not re.search("['\"]", repr(value))
            yield f"| `{key}` | {f'`{value}`' if plain else 'set, and not shown'} |"
