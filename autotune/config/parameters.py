"""The `parameters` of a search space: a range or a list of choices for each swept key."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pydantic import ValidationError

from autotune.config import keys
from autotune.config.layers import Setting, mapping_layer, refuse_problems, unknown
from autotune.config.verl import translation
from autotune.config.yaml_files import YamlMapping
from autotune.store.run_records import Value
from trainer.section import Section


class _WrittenRange(Section):
    low: int | float
    high: int | float
    log: bool = False
    step: int | float | None = None


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool = False
    integer: bool = False
    step: float | None = None

    @property
    def extremes(self) -> tuple[Value, ...]:
        return (self.low, self.high)


@dataclass(frozen=True)
class Choices:
    values: tuple[Value, ...]

    @property
    def extremes(self) -> tuple[Value, ...]:
        return self.values


Parameter = Interval | Choices


def read_parameters(block: YamlMapping, folder: Path) -> dict[str, tuple[Parameter, Setting]]:
    """Each swept key under its own name, with its range and where it was written."""
    found: dict[str, tuple[Parameter, Setting]] = {}
    for setting in _entries(block, ""):
        key = translation.canonical(setting.spelling)
        if not keys.is_key(key):
            if setting.spelling in translation.known_keys():
                raise setting.error("is a verl key that means nothing here, so it cannot be swept")
            raise setting.error(unknown(setting.spelling))
        if key in found:
            raise setting.error(f"is already swept at {found[key][1].place}")
        found[key] = _parameter(key, setting, folder), setting
    return found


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


def _parameter(key: str, setting: Setting, folder: Path) -> Parameter:
    spec = setting.value
    if isinstance(spec, YamlMapping):
        if strange := sorted(spec.keys() - {"choices", *_WrittenRange.model_fields}):
            raise setting.error(
                f"has `{strange[0]}`, but a range is made of low, high, log and step"
            )
        if "choices" not in spec:
            return _interval(key, setting, spec)
        if len(spec) > 1:
            raise setting.error("has both choices and a range")
        spec = spec["choices"]
    if not isinstance(spec, list):
        raise setting.error("needs {low: …, high: …} or a list; a fixed value belongs in `base`")
    values: list[Value] = []
    for choice in spec:
        layer = mapping_layer({setting.spelling: choice}, folder, setting.place)
        refuse_problems(layer)
        value = cast(Value, layer[key].value if key in layer else None)
        if value not in values:
            values.append(value)
    if not values:
        raise setting.error("has an empty list of choices")
    return Choices(tuple(values))


def _interval(key: str, setting: Setting, spec: YamlMapping) -> Interval:
    try:
        low, high, log, step = dict(_WrittenRange.model_validate(spec)).values()
    except ValidationError as error:
        word = str(error.errors()[0]["loc"][0])
        if spec.get(word) is None:
            raise setting.error(f"has a range with no `{word}`") from None
        kind = "true or false" if word == "log" else "a number"
        raise setting.error(f"needs `{word}` to be {kind}, not {spec[word]!r}") from None
    if low > high:
        raise setting.error(f"has an empty range: low ({low:g}) is above high ({high:g})")
    if low == high:
        raise setting.error(f"has an empty range: both ends are {low:g}; set it in `base` instead")
    if log and low <= 0:
        raise setting.error(f"has a log range, which must start above 0, not at {low:g}")
    if step is not None and (log or not 0 < step <= high - low):
        raise setting.error("needs a step that fits inside its range, and no `log` with it")
    # A key of an outside trainer has no known type, so the way its ends are written decides.
    types = keys.types_of(key) or {type(low), type(high), type(step or low)}
    if float in types:
        return Interval(float(low), float(high), log, False, step)
    if int not in types:
        raise setting.error("is not a number, so it needs a list of choices")
    if any(number != int(number) for number in (low, high, step or 1)):
        raise setting.error("is a whole number, so its range needs whole numbers")
    return Interval(int(low), int(high), log, True, step and int(step))
