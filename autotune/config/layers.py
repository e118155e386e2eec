"""One source of settings, such as a file or the command line, under our own key names."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.config import keys, paths
from autotune.config.yaml_files import YamlMapping, parse_yaml, read_yaml
from autotune.integrations.verl import translation
from trainer.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setting:
    value: object
    spelling: str
    """The key as the user wrote it."""
    place: str = ""

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}{': ' if self.place else ''}`{self.spelling}` {problem}")


Layer = dict[str, Setting]


def file_layer(path: Path) -> Layer:
    return mapping_layer(read_yaml(path), path.parent)


def mapping_layer(
    values: Mapping[str, object], folder: Path = Path(), place: str = "", below: Layer | None = None
) -> Layer:
    """From nested or dotted keys. Relative paths start at `folder`.

    Some of verl's keys combine in pairs, and the other half may be in the layer `below`.
    """
    written: Layer = {}
    for setting in leaves(values, "", place):
        if earlier := written.get(setting.spelling):
            raise setting.error(f"is already set at {earlier.place}")
        written[setting.spelling] = setting
    return _translated(written, folder, below or {})


def parse_overrides(overrides: Sequence[str]) -> dict[str, object]:
    """`KEY=VALUE` arguments. As in a shell script, the last word on a key wins."""
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip().lstrip("+")
        if not key or not equals:
            raise InputError(f"`{override}` is not of the form KEY=VALUE")
        # Only these openings make YAML of a value; `a: b` or `x #1` is a name, not a mapping.
        structured = re.match(r"""\s*[\[{"']|[-+\w.~]*\Z""", text) and text not in ("-", "---")
        values[key] = parse_yaml(text, f"`{key}`") if structured else text
    return values


def unknown(setting: Setting) -> InputError:
    if keys.is_section(setting.spelling):
        example = next(key for key in keys.fields() if key.startswith(f"{setting.spelling}."))
        return setting.error(f"is a group of settings; set one of them, such as `{example}`")
    known = [*keys.fields(), *translation.known_keys()]
    return setting.error(f"is unknown{keys.suggest(setting.spelling, known)}")


def leaves(values: Mapping[str, object], prefix: str = "", place: str = "") -> Iterator[Setting]:
    for name, value in values.items():
        key = prefix + name.lstrip("+")
        here = values.places[name] if isinstance(values, YamlMapping) and not place else place
        if isinstance(value, Mapping) and not keys.open_parent(key):
            yield from leaves(value, f"{key}.", place)
        elif not (value is None and keys.is_section(key)):  # a heading with nothing under it
            yield Setting(_plain(value), key, here)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _values(layer: Layer) -> dict[str, object]:
    return {key: setting.value for key, setting in layer.items()}


def _translated(written: Layer, folder: Path, below: Layer) -> Layer:
    translated = translation.translate(_values(written), _values(below))
    if translated.ignored:
        ignored = ", ".join(translated.ignored)
        logger.warning("These verl keys mean nothing here, and are ignored: %s", ignored)
    for caution in translated.cautions:
        logger.warning("%s", caution)
    layer = {}
    for key, value in translated.values.items():
        source = written.get(translated.origins.get(key, key), Setting(value, key))
        if not keys.is_key(key):
            raise unknown(source)
        layer[key] = Setting(paths.absolute(key, value, folder), source.spelling, source.place)
    return layer
