"""Reads YAML 1.2 as plain data, within limits, and remembers the line of every key."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from trainer.data.text import open_text
from trainer.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000
"""Counted with aliases expanded, so that a small file cannot stand for a huge one."""

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "merge", "timestamp", "value")
_TOO_DEEP = f"is nested deeper than {MAX_DEPTH} levels, the limit for a config"


class YamlMapping(dict[str, object]):
    """A mapping that can say where each of its keys was written."""

    places: dict[str, str]

    @classmethod
    def of(cls, values: Mapping[str, object], place: str) -> "YamlMapping":
        """For settings that come from Python."""
        mapping = cls({str(key): _as_if_read(value, place) for key, value in values.items()})
        mapping.places = dict.fromkeys(mapping, place)
        return mapping


def _as_if_read(value: Any, place: str) -> object:
    if isinstance(value, Mapping):
        return YamlMapping.of(value, place)
    if isinstance(value, list | tuple | range):
        return [_as_if_read(item, place) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's arrays and numbers


class _Constructor(SafeConstructor):
    def mapping(self, node: MappingNode) -> YamlMapping:
        self.flatten_mapping(node)
        mapping = YamlMapping((k.value, self.construct_object(v, True)) for k, v in node.value)
        mapping.places = {key.value: _place(key) for key, _ in node.value}
        return mapping


class _Representer(SafeRepresenter):
    """What it writes means the same in YAML 1.1, which TRL reads."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, text: str) -> Any:
        quoted = re.fullmatch(r"(?i)yes|no|on|off|[-+]?[\d_.]+:.*|.*\?.*", text)
        # Outside double quotes, some line breaks are read back as spaces.
        style = '"' if not text.isprintable() else "'" if quoted else None
        return self.represent_scalar(_TAG + "str", text, style)

    def number(self, number: float) -> Any:
        node = self.represent_float(number)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_Constructor.add_constructor(_TAG + "map", _Constructor.mapping)
for _kind in ("timestamp", "value"):  # `2026-01-01` and `=` are text
    _Constructor.add_constructor(_TAG + _kind, _Constructor.construct_yaml_str)
_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)
_Representer.add_representer(YamlMapping, _Representer.represent_dict)
_Representer.add_representer(list, lambda r, items: r.represent_sequence(_TAG + "seq", items, True))


def read_limited(path: Path) -> str:
    with open_text(path) as stream:
        text = stream.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    return text


def read_yaml(path: Path) -> YamlMapping:
    """The mapping in a YAML or JSON file."""
    value = parse_yaml(read_limited(path), str(path))
    if not isinstance(value, YamlMapping | None):
        raise InputError(f"{path} must hold lines of `key: value`")
    return value or YamlMapping()


def parse_yaml(text: str, name: str) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _Constructor, MAX_DEPTH
    stream = io.StringIO(text)
    stream.name = name
    try:
        if (node := yaml.compose(stream)) is None:
            return None
        _check(node, name)
        return yaml.constructor.construct_document(node)
    except MaxDepthExceededError:
        raise InputError(f"{name} {_TOO_DEEP}") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise InputError(f"{name}:{line}: not valid YAML: {error.problem}{hint}") from None
    except YAMLError:
        raise InputError(f"{name} is not a text file") from None
    except (ValueError, LookupError, AssertionError) as error:
        raise InputError(f"{name} holds a value that cannot be read: {error}") from None


def dump_yaml(data: object) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 100
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, stream)
    return stream.getvalue()


def _place(node: Node) -> str:
    return f"{node.start_mark.name}:{node.start_mark.line + 1}"


def _check(root: Node, name: str) -> None:
    """Visit every value as often as aliases repeat it, before any is built."""
    waiting = [(root, 0)]
    for _ in range(MAX_VALUES):
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{name} {_TOO_DEEP}")
        if (kind := str(node.tag).removeprefix(_TAG)) not in _PLAIN_TAGS:
            raise InputError(f"{_place(node)}: the tag `{kind}` is not allowed in a config")
        if isinstance(node, MappingNode):
            seen: dict[str, Node] = {}
            for key, item in node.value:
                if not isinstance(key, ScalarNode):
                    raise InputError(f"{_place(key)}: a key must be plain text")
                if (first := seen.setdefault(key.value, key)) is not key:
                    problem = f"`{key.value}` is already set at {_place(first)}"
                    raise InputError(f"{_place(key)}: {problem}")
                waiting.append((item, depth + 1))
        elif not isinstance(node, ScalarNode):
            waiting += [(item, depth + 1) for item in node.value]
        if not waiting:
            return
    raise InputError(
        f"{name} holds more than {MAX_VALUES:,} values with its aliases expanded, "
        "the limit for a config"
    )
