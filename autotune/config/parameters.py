"""The `parameters` of a search space: a range or a list of choices for each swept key."""

import math
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from autotune.config import keys
from autotune.config.layers import Layer, Setting, mapping_layer, refuse_problems, unknown
from autotune.config.verl import translation
from autotune.config.yaml_files import YamlMapping
from autotune.store.ranges import Range
from autotune.store.run_records import Value

_RANGE_WORDS = {"low", "high", "log", "step"}


def read_parameters(block: YamlMapping, folder: Path) -> tuple[dict[str, Range], Layer]:
    """Each swept key under its own name, with its range and where it was written."""
    ranges: dict[str, Range] = {}
    written: Layer = {}
    for setting in _entries(block, ""):
        key = translation.canonical(setting.spelling)
        if not keys.is_key(key):
            if setting.spelling in translation.known_keys():
                raise setting.error("is a verl key that means nothing here, so it cannot be swept")
            raise setting.error(unknown(setting.spelling))
        if key in written:
            raise setting.error(f"is already swept at {written[key].place}")
        ranges[key], written[key] = _parameter(key, setting, folder), setting
    return ranges, written


def twins(spelling: str, value: Value) -> list[str]:
    """Our keys behind a verl key that sets several alike, as `clip_ratio` sets both clips."""
    if keys.is_key(spelling) or not isinstance(value, float):
        return []
    return [
        key
        for key, other in translation.translate({spelling: value}).values.items()
        if other == value
    ]


def _entries(block: YamlMapping, prefix: str) -> Iterator[Setting]:
    for name, value in block.items():
        spelling = prefix + name
        if isinstance(value, YamlMapping) and _holds_parameters(value):
            yield from _entries(value, f"{spelling}.")
        else:
            yield Setting(value, spelling, block.places[name])


def _holds_parameters(block: YamlMapping) -> bool:
    """Tells `actor: {lr: [...]}` from a range, even one whose words are misspelt."""
    return any(
        isinstance(item, YamlMapping | list) for word, item in block.items() if word != "choices"
    )


def _parameter(key: str, setting: Setting, folder: Path) -> Range:
    spec = {"choices": setting.value} if isinstance(setting.value, list) else setting.value
    if not isinstance(spec, dict) or not isinstance(spec.get("choices", []), list):
        raise setting.error("needs {low: …, high: …} or a list; a fixed value belongs in `base`")
    if strange := sorted(spec.keys() - {"choices", *_RANGE_WORDS}):
        raise setting.error(f"has `{strange[0]}`, but a range is made of low, high, log and step")
    try:
        if "choices" not in spec:
            return _interval(key, setting, Range.model_validate(spec))
        if len(spec) > 1:
            raise setting.error("has both choices and a range")
        return _choices(key, setting, spec["choices"], folder)
    except ValidationError as error:
        word = error.errors()[0]["loc"][0]
        raise setting.error(f"has a value of the wrong kind in `{word}`") from None


def _choices(key: str, setting: Setting, written: list[object], folder: Path) -> Range:
    values = []
    for choice in written:
        layer = mapping_layer({setting.spelling: choice}, folder, setting.place)
        refuse_problems(layer)
        if (value := layer[key].value if key in layer else None) not in values:
            values.append(value)
    if not values:
        raise setting.error("has an empty list of choices")
    return Range.model_validate({"choices": values})


def _interval(key: str, setting: Setting, written: Range) -> Range:
    low, high, log, step = written.low, written.high, written.log, written.step
    if low is None or high is None or not math.isfinite(high - low):
        raise setting.error("has a range that needs a number in both `low` and `high`")
    if low >= high:
        raise setting.error(f"has an empty range: low ({low:g}) is not below high ({high:g})")
    if log and low <= 0:
        raise setting.error(f"has a log range, which must start above 0, not at {low:g}")
    if step is not None and (log or not 0 < step <= high - low):
        raise setting.error("needs a step that fits inside its range, and no `log` with it")
    # A key of an outside trainer has no known type, so the way its ends are written decides.
    types = keys.types_of(key) or {type(low), type(high), type(step or low)}
    if float in types:
        return Range(low=float(low), high=float(high), log=log, step=step)
    if int not in types:
        raise setting.error("is not a number, so it needs a list of choices")
    if any(number != int(number) for number in (low, high, step or 1)):
        raise setting.error("is a whole number, so its range needs whole numbers")
    return Range(low=int(low), high=int(high), log=log, integer=True, step=step and int(step))
