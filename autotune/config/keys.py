"""The dotted keys of a config model, and conversion between dotted and nested forms."""

import functools
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from autotune.config.run_config import RunConfig
from autotune.config.search_settings import SearchSettings
from autotune.store.run_records import Value
from trainer.section import Inert, Is


@functools.cache
def fields(model: type[BaseModel] = RunConfig) -> dict[str, FieldInfo]:
    """Every key that holds a value, in the order of declaration."""
    found: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            found |= {f"{name}.{key}": inner for key, inner in fields(field.annotation).items()}
        else:
            found[name] = field
    return found


@functools.cache
def types_of(key: str) -> frozenset[object]:
    """The plain types that a key accepts; none for a key that is not ours."""
    return frozenset(_plain_types(fields()[key].annotation)) if key in fields() else frozenset()


@functools.cache
def facts(key: str) -> tuple[object, ...]:
    """What is stated on the field of a run's or a search's key, and on the sections above it."""
    found: list[object] = []
    level = RunConfig.model_fields | SearchSettings.model_fields
    for name in key.split("."):
        if name not in level:
            break
        found += level[name].metadata
        level = getattr(level[name].annotation, "model_fields", {})
    return tuple(found)


def inert_when(key: str) -> list[Inert]:
    return [fact for fact in facts(key) if isinstance(fact, Inert)]


def marked(key: str, *any_of: Is) -> bool:
    return any(fact in facts(key) for fact in any_of)


def incomparable(
    varied: Collection[str], settings: Mapping[str, object], objective: str = "score"
) -> list[str]:
    """The keys among `varied` whose values change what `objective` measures."""
    kinds = [Is.PROMPTS]
    if objective == "score" or objective.startswith(("pass@", "score/")):
        kinds.append(Is.REWARD)
    if "eval.greedy" in varied or not settings.get("eval.greedy"):
        kinds.append(Is.SAMPLING)
    # Named sets are flattened to `data.val.NAME`.
    own_val = any(value and f"{key}.".startswith("data.val.") for key, value in settings.items())
    return [key for key in varied if marked(key, *kinds) and not (own_val and key == "data.train")]


def open_parent(key: str) -> str | None:
    """The key above this one that holds a mapping with names of the user's choosing."""
    parts = key.split(".")
    above = (".".join(parts[:length]) for length in range(1, len(parts)))
    return next((parent for parent in above if dict in types_of(parent)), None)


def is_key(key: str) -> bool:
    return key in fields() or open_parent(key) is not None


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in fields())


def flatten(config: RunConfig) -> dict[str, Value]:
    """Every setting under its dotted key, as JSON values."""
    flat: dict[str, Value] = {}
    data = config.model_dump(mode="json")
    for key in fields():
        value: Any = functools.reduce(dict.__getitem__, key.split("."), data)
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    return flat


def nest(flat: Mapping[str, object]) -> dict[str, object]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        parent = open_parent(key)
        *sections, name = [*parent.split("."), key[len(parent) + 1 :]] if parent else key.split(".")
        level = nested
        for section in sections:
            if not isinstance(level.get(section), dict):
                level[section] = {}
            level = level[section]
        level[name] = value
    return nested


def _plain_types(annotation: object) -> list[object]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return [type(argument) for argument in arguments]
    if origin is Annotated:
        return _plain_types(arguments[0])
    if origin in (None, tuple, dict):
        return [origin or annotation]
    return [plain for argument in arguments for plain in _plain_types(argument)]
