"""Splits shell text into words, and expands them, without running anything."""

# tree-sitter-bash 0.25 cannot replace the lexer. It splits `files=[$a,$b]` and `p=$a/$b.c` into two
# words without reporting an error, and it fails to parse one of verl's own example scripts.

import ast
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

UNKNOWN = "\0"
"""Stands in a word for what only running the script could tell, such as `$(date)`."""
UNSET = "\2"
"""Stands for a variable that nothing has set."""
MAX_CHARACTERS = 1_000_000
"""Of all expansions together, so that a small script cannot stand for a huge one."""

_BREAK = "\1"
_OF_THE_MOMENT = ("RANDOM", "SECONDS", "BASH_SOURCE", "HOSTNAME", "OSTYPE", "UID", "EUID")
_CLOSERS = {"(": ")", "{": "}", "`": "`", '"': '"', "'": "'"}
_OPERATOR = re.compile(r"\n|;;&?|&&|\|\||&>>?|\d*(?:>>|>&|<&|<<<|<<-?|[<>])|[;&|()]")
# A space after the backslash breaks the script in a shell, but what was meant is plain.
_GAP = re.compile(r"(?:[^\S\n]|\\[^\S\n]*\n|#.*)*")
_CONTINUATION = re.compile(r"\\[^\S\n]*\n")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_BRACED = re.compile(r"([A-Za-z_]\w*|\d+|[@*])(?:\[([@*])\])?(:?[-=+?])?(.*)", re.S)
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: int(base ** min(power, 64)),
}
# How verl's scripts tell an Ascend NPU, which we do not run on.
_DEVICE = re.compile(r"\$\(python3? -c .import torch_npu.[^|]*&& echo npu \|\| echo (\w+)\)")


class ShellError(ValueError):
    """Text that no shell would accept, or that is past our limits."""


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    line: int
    is_operator: bool = False


def tokens(text: str) -> Iterator[Word]:
    """As written, quotes included."""
    position, line = 0, 1
    documents: list[str] = []
    previous = ""
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        line += gap[0].count("\n")
        found = _OPERATOR.match(text, gap.end())
        try:
            position = found.end() if found else _word_end(text, gap.end())
        except ShellError as error:
            raise ShellError(f"{error} (from line {line})") from None
        token = Word(text[gap.end() : position], line, bool(found))
        yield token
        if previous in ("<<", "<<-"):
            documents.append(token.text.strip("'\"\\"))
        while token.text == "\n" and documents:
            last = rf"^[ \t]*{re.escape(documents.pop(0))}[ \t]*$"
            end = re.compile(last, re.M).search(text, position)
            position = end.end() if end else len(text)
        line += text.count("\n", gap.end(), position)
        previous = token.text


def _word_end(text: str, position: int) -> int:
    while position < len(text) and not (text[position].isspace() or text[position] in ";&|()<>"):
        if text.startswith(("\\ ", "\\\t"), position) and _CONTINUATION.match(text, position):
            break
        position = _piece_end(text, position, quoted=False)
    return position


def _piece_end(text: str, start: int, quoted: bool) -> int:
    """The end of the escape, quotation, substitution or single character at `start`."""
    if text[start] == "\\":
        return min(start + 2, len(text))
    if text.startswith(("$(", "${"), start):
        return _closed(text, start + 1)
    return _closed(text, start) if text[start] in ('`"' if quoted else "`'\"") else start + 1


def _closed(text: str, start: int) -> int:
    opener, position = text[start], start + 1
    while position < len(text):
        if text[position] == _CLOSERS[opener]:
            return position + 1
        if opener == "'":
            position += 1
        elif opener == "(" == text[position]:
            position = _closed(text, position)
        else:
            position = _piece_end(text, position, quoted=opener in '"`')
    raise ShellError(f"a {opener} is never closed")


@dataclass
class Variables:
    """What the script has set so far, above our environment. Every value is an array."""

    values: dict[str, list[str]] = field(default_factory=dict)
    sure: bool = True
    deferred: bool = False
    """These two describe the command that is being read."""
    _volatile: set[str] = field(default_factory=set)
    """The names that a function sets, which it may do again at any time."""
    _spent: int = 0

    def assign(self, name: str, items: list[str], *, sure: bool = True) -> None:
        """Of a value that is in doubt, only the keys of the overrides that it may hold are kept."""
        before = self.values.get(name, [])
        self._volatile.update([name] * self.deferred)
        if not (sure and self.sure) or name in self._volatile:
            kept = before if len(items) > len(before) and items[: len(before)] == before else []
            doubted = " ".join(before[len(kept) :] + items[len(kept) :])
            keys = dict.fromkeys(re.findall(r"(?<!\S)[^\s=]+\.[^\s=]+=", doubted))
            items = [*kept, " ".join(key + UNKNOWN for key in keys) or UNKNOWN]
        self.values[name] = items

    def words(self, written: str) -> list[str]:
        """The arguments that one written word becomes."""
        words = self._expand(written, quoted=False).split(_BREAK)
        is_empty_string = words == [""] and written[-1:] in "'\"" and "@" not in written
        return words if is_empty_string else [word for word in words if word]

    def text(self, written: str) -> str:
        """A word that is not split, such as the right side of an assignment."""
        return self._expand(written, quoted=False).replace(_BREAK, " ")

    def _expand(self, text: str, quoted: bool) -> str:
        pieces, position = [], 0
        while position < len(text):
            name = _NAME.match(text, position + 1) if text[position] == "$" else None
            end = name.end() if name else _piece_end(text, position, quoted)
            pieces.append(self._piece(text[position:end], quoted))
            position = end
            self._spent += len(pieces[-1])
            if self._spent > MAX_CHARACTERS:
                raise ShellError(f"it expands to over {MAX_CHARACTERS:,} characters, the limit")
        return "".join(pieces)

    def _piece(self, piece: str, quoted: bool) -> str:
        if len(piece) == 1:
            return piece
        if piece[0] == "\\":
            stays = quoted and piece[1] not in '$`"\\\n'
            return piece if stays else piece[1].strip("\n")
        if piece[0] in "'\"":
            return piece[1:-1] if piece[0] == "'" else self._expand(piece[1:-1], quoted=True)
        if piece.startswith("$(("):
            value = self._arithmetic(self._expand(piece[3:-2], quoted=True))
        elif piece.startswith(("`", "$(")):
            device = _DEVICE.fullmatch(piece)
            value = device[1] if device else "." if piece in ("$(pwd)", "`pwd`") else UNKNOWN
        else:
            value = self._parameter(piece[2:-1] if piece[1] == "{" else piece[1:], quoted)
        return value if quoted else re.sub(r"\s+", _BREAK, value)

    def _parameter(self, inside: str, quoted: bool) -> str:
        if not (match := _BRACED.fullmatch(inside)) or (match[4] and not match[3]):
            return UNKNOWN
        name, index, action, operand = match.groups()
        value = self._lookup(name, index)
        if action is None:
            return UNSET if value is None else value
        is_set = value is not None and (value.strip(UNSET) != "" or action[0] != ":")
        if action[-1] == "+" and UNKNOWN not in (value or ""):
            return self._expand(operand, quoted) if is_set else ""
        if is_set or action[-1] == "?":
            return value or UNSET * (not is_set)
        value = self._expand(operand, quoted)
        if action[-1] == "=":
            self.assign(name, [value])
        return value

    def _lookup(self, name: str, index: str | None = None) -> str | None:
        if name.isdecimal():
            return UNKNOWN if name == "0" or "@" in self.values else None
        if name in "@*":
            name, index = "@", name
        if name in self.values:
            items = self.values[name]
            if index in ("@", "*"):
                return (_BREAK if index == "@" else " ").join(items)
            return "".join(items[:1])
        if index in ("@", "*"):
            return ""  # the script is read as if called with no arguments
        if name in _OF_THE_MOMENT:
            return UNKNOWN
        return {"HOME": "~", "PWD": "."}.get(name, os.environ.get(name))

    def _arithmetic(self, expression: str) -> str:
        try:
            return str(self._evaluate(ast.parse(expression.strip(), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
            return UNKNOWN

    def _evaluate(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)):
                pass
            case ast.Name(id=name):
                value = int(self._lookup(name) or "")
            case ast.BinOp(left=left, op=action, right=right):
                value = _ARITHMETIC[type(action)](self._evaluate(left), self._evaluate(right))
            case _:
                raise ValueError("not arithmetic")
        if not 0 <= value < 2**63:
            raise ValueError("a shell rounds or overflows here as Python does not")
        return value
