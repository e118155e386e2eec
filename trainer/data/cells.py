"""Lists and objects that a table could only hold as text: JSON, or what pandas writes."""

import ast
import json
import re
import warnings
from collections.abc import Iterable

_TOKEN = re.compile(
    r"""(?P<array>array\(|,\s*dtype=[^)]*|(?:np\.\w+)\()"""
    r"""|(?P<value>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\w]+)"""
    r"""|(?P<open>[\[{(])|(?P<close>[\]})])|\S""",
    re.DOTALL,
)
_PANDAS_LIST = re.compile(r"""\[(\s*-?[\d.]+\s+-?[\d.]|'|"(?:[^"\\]|\\.)*"(\s+["']|,\s*'))""")


def unpacked(value: object) -> object:
    """The list or object that `value` spells, or else `value`."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, _python):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def holds_lists(cells: Iterable[str]) -> bool:
    """Whether pandas wrote this column from lists.

    `['a' 'b']`, `['a']` and `[1 2]` show that it did. `[1, 2]` does not: it may be an interval.
    """
    filled = [cell for cell in cells if cell]
    return all(isinstance(unpacked(cell), list) for cell in filled) and any(
        map(_PANDAS_LIST.match, filled)
    )


def _python(text: str) -> object:
    """Lists that came from Parquet are NumPy arrays, which print with no commas between items."""
    pieces, after_value = [], False
    for token in _TOKEN.finditer(text):
        piece, kind = token[0], token.lastgroup
        if piece == "...":
            raise ValueError("NumPy left out the middle of a long list")
        if kind == "array" and not piece.endswith("("):
            continue
        if after_value and kind in ("array", "value", "open"):
            pieces.append(",")
        pieces.append("(" if kind == "array" else "None" if piece == "nan" else piece)
        after_value = kind in ("value", "close")
    with warnings.catch_warnings(action="ignore"):  # of escapes such as LaTeX's `\d`
        return ast.literal_eval("".join(pieces))
