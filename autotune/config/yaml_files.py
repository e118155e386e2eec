"""Reads YAML as plain data, within limits, and remembers the line of every key."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from trainer.data.text import open_text
from trainer.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000
"""Counted with aliases expanded, so that a small file cannot stand for a huge one."""

_TAG = "tag:yaml.org,2002:"


class Block(dict[str, object]):
    """A mapping that can say where each of its keys was written."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. PyYAML's own read `1e-5` as text, `off` as false and `010` as 8."""

    yaml_implicit_resolvers = {}  # noqa: RUF012
    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.name)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would read as something else."""

    def ignore_aliases(self, data: object) -> bool:
        return True


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)

_Dumper.add_representer(
    # Outside double quotes, PyYAML reads some line breaks back as spaces.
    str,
    lambda dumper, text: dumper.represent_scalar(
        _TAG + "str", text, None if text.isprintable() else '"'
    ),
)
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence(_TAG + "seq", items, flow_style=True)
)


def read_yaml(path: Path) -> Block:
    """The mapping in a YAML or JSON file."""
    with open_text(path, errors="replace") as stream:
        text = stream.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    value = parse_yaml(text, str(path))
    if value is None:
        return Block()
    if not isinstance(value, Block):
        raise InputError(f"{path} must hold lines of `key: value`")
    return value


def parse_yaml(text: str, name: str) -> object:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        loader = _Loader(text)
        loader.name = name
        node = loader.get_single_node()
        return None if node is None else _build(node, name, 0, iter(range(MAX_VALUES)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise InputError(f"{name}:{line}: not valid YAML: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not a text file") from error


def dump_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested deeper than {MAX_DEPTH} levels, the limit for a config")


def _build(node: yaml.Node, name: str, depth: int, allowance: Iterator[int]) -> object:
    if depth > MAX_DEPTH:
        raise _too_deep(name)
    if next(allowance, None) is None:
        raise InputError(
            f"{name} holds more than {MAX_VALUES:,} values with its aliases expanded, "
            "the limit for a config"
        )
    kind = node.tag.removeprefix(_TAG)
    if isinstance(node, yaml.SequenceNode) and kind == "seq":
        return [_build(item, name, depth + 1, allowance) for item in node.value]
    if isinstance(node, yaml.MappingNode) and kind == "map":
        return _build_block(node, name, depth + 1, allowance)
    return _scalar(node, kind, f"{name}:{node.start_mark.line + 1}")


def _build_block(node: yaml.MappingNode, name: str, depth: int, allowance: Iterator[int]) -> Block:
    block = Block()
    merged: list[object] = []
    for key, item in node.value:
        place = f"{name}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{place}: a key must be plain text")
        value = _build(item, name, depth, allowance)
        if key.tag == _TAG + "merge":
            merged += value if isinstance(value, list) else [value]
        elif key.value in block:
            raise InputError(f"{place}: `{key.value}` is already set at {block.places[key.value]}")
        else:
            block[key.value], block.places[key.value] = value, place
    for other in merged:
        if not isinstance(other, Block):
            raise InputError(f"{name}:{node.start_mark.line + 1}: `<<` needs a mapping")
        for inherited in (key for key in other if key not in block):
            block[inherited], block.places[inherited] = other[inherited], other.places[inherited]
    return block


def _scalar(node: yaml.Node, kind: str, place: str) -> object:
    if isinstance(node, yaml.ScalarNode):
        text: str = node.value
        try:
            match kind:
                case "str":
                    return text
                case "null":
                    return None
                case "bool":
                    return text.lower() == "true"
                case "int":
                    return int(text)
                case "float":
                    return float(text)
        except ValueError as error:
            raise InputError(f"{place}: `{text[:40]}` is not a usable number") from error
    raise InputError(f"{place}: the tag `{kind}` is not allowed; a config holds plain data only")
