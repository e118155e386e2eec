"""One source of settings, such as a file or the command line, under our own key names."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from autotune.config import keys, paths
from autotune.config.secret_settings import remember_settings
from autotune.config.suggestions import suggest
from autotune.config.trl_names import TRL_NAMES
from autotune.config.upgrades import RETIRED, written_by_release
from autotune.config.verl import translation
from autotune.config.yaml_files import YamlMapping, parse_yaml, read_yaml
from autotune.process.redaction import hide
from trainer.errors import InputError

logger = logging.getLogger(__name__)

_TIGHT_COLON = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|([{,]\s*[\w.-]+:)(?!\s|//)""")


@dataclass(frozen=True)
class Setting:
    value: object
    spelling: str
    """The key as the user wrote it."""
    place: str = ""
    problem: str = ""
    """Why the key is refused, unless `ignore_keys` names it."""

    def error(self, problem: str) -> InputError:
        place = f"{self.place}: " if self.place else ""
        return InputError(hide(f"{place}`{self.spelling}` {problem}"))


Layer = dict[str, Setting]
"""By our key. A key that is not ours is held too, so that a higher layer can replace it."""


def file_layer(path: Path) -> Layer:
    if str(path).startswith("@") and not path.exists():  # as tutorials write it
        path = Path(str(path)[1:])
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
        remember_settings({setting.spelling: setting.value})
    if written_by_release(written):
        written = {key: setting for key, setting in written.items() if key not in RETIRED}
    layer, ignored = translated_layer(written, below)
    if ignored:
        logger.warning("These verl keys mean nothing here, and are ignored: %s", ", ".join(ignored))
    return {key: replace(s, value=paths.absolute(key, s.value, folder)) for key, s in layer.items()}


def parse_overrides(overrides: Sequence[str] | Mapping[str, object]) -> dict[str, object]:
    """`KEY=VALUE` arguments. As in a shell script, the last word on a key wins."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip().lstrip("+")
        if not key or not equals:
            raise InputError(hide(f"`{override}` is not of the form KEY=VALUE"))
        # Only these openings make YAML of a value; `a: b` or `x #1` is a name, not a mapping.
        structured = re.match(r"""\s*[\[{"']|[-+\w.~]*\Z""", text) and text not in ("-", "---")
        if text.lstrip().startswith("{"):  # Hydra needs no space after a colon, and YAML does
            text = _TIGHT_COLON.sub(lambda found: found[1] or f"{found[2]} ", text)
        values[key] = parse_yaml(text, f"`{key}`") if structured else text
    return values


def unknown(key: str) -> str:
    """What is wrong with a key that nobody knows."""
    if key in RETIRED:
        return "is gone, with the mechanism that it tuned; remove it (see CHANGELOG.md)"
    if keys.is_section(key):
        example = next(known for known in keys.fields() if known.startswith(f"{key}."))
        return f"is a group of settings; set one of them, such as `{example}`"
    if (
        ours := TRL_NAMES.get(re.sub(r"^(actor|rollout|model|data|trainer)\.", "", key))
    ) and not ours.endswith(key.rpartition(".")[2]):
        return f"is TRL's name; did you mean `{ours}`?"
    return f"is unknown{suggest(key, [*keys.fields(), *translation.known_keys()])}"


def without_ignored(layer: Layer) -> Layer:
    """`ignore_keys` names keys as they were written. Our own cannot be ignored."""
    patterns = _ignored(layer)
    return {
        key: setting
        for key, setting in layer.items()
        if keys.is_key(setting.spelling)
        or not any(fnmatchcase(setting.spelling, pattern) for pattern in patterns)
    }


def refused(layer: Layer) -> list[Setting]:
    """The settings that cannot be honoured, and that nobody chose to ignore."""
    return [setting for setting in without_ignored(layer).values() if setting.problem]


def _ignored(layer: Layer) -> list[str]:
    given = layer["ignore_keys"].value if "ignore_keys" in layer else None
    return [str(name) for name in (given if isinstance(given, list | tuple) else [given]) if name]


def refuse_problems(layer: Layer) -> None:
    """All at once, so that a fork's config takes one try to mend."""
    if not (settings := refused(layer)):
        return
    lines = [str(setting.error(setting.problem)) for setting in settings]
    if foreign := [
        s.spelling for s in settings if not re.search("did you|group of|is gone", s.problem)
    ]:
        names = ",".join([*_ignored(layer), *foreign])
        lines.append(
            "To keep such settings, run your own trainer under `command:`, with them in "
            f"`outside.values`. To train here without them, set ignore_keys=[{names}]"
        )
    raise InputError("\n".join(lines))


def leaves(values: Mapping[str, object], prefix: str = "", place: str = "") -> Iterator[Setting]:
    for name, value in values.items():
        key = prefix + str(name).lstrip("+")
        here = values.places[name] if isinstance(values, YamlMapping) and not place else place
        if isinstance(value, Mapping) and not keys.open_parent(key):
            yield from leaves(value, f"{key}.", place)
        elif not (value is None and keys.is_section(key)):  # a heading with nothing under it
            yield Setting(_plain(value), key, here)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def translated_layer(written: Layer, below: Layer | None = None) -> tuple[Layer, list[str]]:
    """Under our keys; and the verl keys that mean nothing here."""
    below = below or {}
    values = ({key: setting.value for key, setting in one.items()} for one in (written, below))
    translated = translation.translate(*values)
    layer = {
        key: replace(written[key], problem=translated.refused.get(key, ""))
        for key in (*translated.ignored, *translated.refused)
    }
    for key, value in translated.values.items():
        source = written[translated.origins[key]]
        problem = "" if keys.is_key(key) else unknown(source.spelling)
        layer[key] = replace(source, value=value, problem=problem)
    # An alias that now has a usable value withdraws a lower layer's refusal of it.
    cleared = written.keys() & below.keys() - keys.fields().keys()
    return {key: written[key] for key in cleared} | layer, translated.ignored
