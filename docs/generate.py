"""Writes the pages that come from the code: `make docs`. A test checks that they are current."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from autotune.config import keys
from autotune.config.loading import load_run_config
from autotune.config.run_config import RunConfig
from autotune.config.search_settings import SearchSettings
from autotune.config.verl import translation
from trainer.section import Is
from trainer.signals import Signals

DOCS = Path(__file__).parent
MARK = "<!-- Everything below is written by `make docs`. -->"
_FIELDS = keys.flatten(RunConfig())
_DEFAULTS = {k: v for k, v in keys.flatten(load_run_config(None)).items() if v != _FIELDS[k]}
"""Those that loading chooses."""


def pages() -> dict[Path, str]:
    return {
        DOCS / "config.md": _below_mark("config.md", _config_tables()),
        DOCS / "metrics.md": _below_mark("metrics.md", _metrics_table()),
        DOCS / "run-config.schema.json": _json(_run_schema()),
        DOCS / "search-space.schema.json": _json(_space_schema()),
    }


def _below_mark(name: str, lines: Iterator[str]) -> str:
    head = (DOCS / name).read_text().partition(MARK)[0]
    return head + "\n".join([MARK, *lines]) + "\n"


def _json(schema: dict[str, Any]) -> str:
    """A line for each key, so that a change is easy to read."""
    rows = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in schema.pop("properties").items())
    return json.dumps(schema)[:-1] + ', "properties": {\n' + ",\n".join(rows) + "\n}}\n"


def _cell(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def _config_tables() -> Iterator[str]:
    yield "\nThese are the keys that most runs need. The rest are [advanced](#advanced-keys).\n"
    yield from _key_table(RunConfig, [key for key in keys.fields() if keys.marked(key, Is.BASIC)])
    yield "\n## Search settings\n"
    yield "These stand at the top level of a [search space](search-spaces.md).\n"
    yield from _key_table(SearchSettings, list(keys.fields(SearchSettings)))
    yield "\n## Advanced keys"
    advanced = [key for key in keys.fields() if not keys.marked(key, Is.BASIC)]
    table = [key for key in advanced if key.startswith("watchdog.table.")]
    rest = [key for key in advanced if key not in table and not _repeats_actor(key)]
    repeated = (f"`{key}`" for key in advanced if _repeats_actor(key))
    yield f"\nThese have the meanings and defaults of the actor's: {', '.join(repeated)}.\n"
    yield from _key_table(RunConfig, rest)
    yield "\n## The monitoring table\n"
    yield "These are the thresholds and factors of [its rules](monitoring-table.md).\n"
    yield from _key_table(RunConfig, table)


def _repeats_actor(key: str) -> bool:
    own, actors = (keys.fields().get(name) for name in (key, key.replace("critic.", "actor.")))
    if own is None or actors is None or not key.startswith("critic."):
        return False
    return (own.default, own.description) == (actors.default, actors.description)


def _key_table(model: type[BaseModel], names: list[str]) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key in names:
        field = keys.fields(model)[key]
        own = field.get_default(call_default_factory=True)
        default = json.dumps(_DEFAULTS.get(key, own)).strip('"')
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = _cell(field.description)
        if any(f"`{choice}`" not in meaning for choice in choices):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        free = "†" * keys.marked(key, Is.FREE_ON_RESUME)
        yield f"| `{key}`{free} | `{default}` | {meaning} |"


def _metrics_table() -> Iterator[str]:
    yield "\n| Metric | Meaning |\n|---|---|"
    (definition,) = ast.parse(inspect.getsource(Signals)).body
    assert isinstance(definition, ast.ClassDef)
    for field, text in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
            yield f"| `{ast.unparse(field.target)}` | {_cell(ast.literal_eval(text.value))} |"


def _properties(model: type[BaseModel]) -> dict[str, Any]:
    """Each key in its dotted form, and each section as a reference to those for the nested form."""
    schema = model.model_json_schema()
    found: dict[str, Any] = {}

    def walk(node: dict[str, Any], prefix: str) -> None:
        for name, item in node["properties"].items():
            key = prefix + name
            if "$ref" in item:
                walk(schema["$defs"][item["$ref"].rpartition("/")[2]], f"{key}.")
                inside = [other for other in found if other.startswith(f"{key}.")]
                nested = {other.removeprefix(f"{key}."): _same_as(other) for other in inside}
                found[key] = {"type": ["object", "null"], "properties": nested}
            else:
                found[key] = {word: value for word, value in item.items() if word != "title"}
                found[key] |= {"default": _DEFAULTS[key]} if key in _DEFAULTS else {}

    walk(schema, "")
    return found


def _same_as(key: str) -> dict[str, str]:
    return {"$ref": f"#/properties/{key}"}


def _schema(title: str, properties: dict[str, Any], **more: object) -> dict[str, Any]:
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, "title": title, "type": "object", **more, "properties": properties}


def _run_schema() -> dict[str, Any]:
    # Other keys stay allowed, because verl's are accepted too.
    short = {alias: _same_as(translation.canonical(alias)) for alias in ("kl_coef", "target_kl")}
    return _schema("autotune run config", _properties(RunConfig) | short)


def _space_schema() -> dict[str, Any]:
    number = {"type": "number"}
    words = {"low": number, "high": number, "step": number, "log": {"type": "boolean"}}
    parameter = {"type": ["object", "array"], "minItems": 1, "properties": words}
    properties = {
        "base": {"anyOf": [{"type": "string"}, {"$ref": "run-config.schema.json"}]},
        "parameters": {"type": "object", "minProperties": 1, "additionalProperties": parameter},
        **_properties(SearchSettings),
    }
    return _schema(
        "autotune search space", properties, required=["parameters"], additionalProperties=False
    )


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
