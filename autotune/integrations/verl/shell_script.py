"""Lists the commands that a shell script would run, following its variables and plain tests."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from autotune.integrations.verl.shell_words import UNKNOWN, Token, Variables, tokens

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    line: int


@dataclass
class _Block:
    """An `if`, a `case` or a loop. `None` means that only running the script could tell."""

    runs: bool | None
    """Whether the branch being read runs."""
    taken: bool | None = False
    """Whether an earlier branch ran."""
    subject: str = ""
    """The word that a `case` compares."""
    patterns: tuple[str, ...] | None = None
    """The alternatives so far, while those of a `case` branch are being read."""

    def branch(self, holds: bool | None) -> None:
        if self.taken or holds is False:
            self.runs = False
        else:
            self.runs = self.taken = True if holds and self.taken is False else None


class Script:
    def __init__(self, text: str) -> None:
        self.variables = Variables()
        self.guessed: dict[str, int] = {}
        """Variables set under a condition that could not be decided, each with its line."""
        self.commands: list[list[Word]] = []
        self._blocks: list[_Block] = []
        self._status: bool | None = None
        joint = ""
        for words, end in _statements(tokens(text)):
            self._statement(words, joint, end)
            joint = end

    def _statement(self, words: list[Token], joint: str, end: str) -> None:
        words = self._keywords(words)
        block = self._blocks[-1] if self._blocks else _Block(True)
        if block.patterns is not None and words:
            self._pattern(block, words, end)
            return
        if words:
            follows = {"&&": self._status, "||": _not(self._status)}.get(joint, True)
            states = [follows, *(block.runs for block in self._blocks)]
            if False not in states:
                status = self._command(words, certain=None not in states)
                self._status = status if follows else None
        if end.startswith(";;"):
            block.patterns = ()

    def _keywords(self, words: list[Token]) -> list[Token]:
        """Open and close blocks, and return the words that follow."""
        while words:
            match words[0].text:
                case "if":
                    self._blocks.append(_Block(True))
                case "elif" if self._blocks:
                    self._blocks[-1].runs = not self._blocks[-1].taken
                case "then" | "else" as word if self._blocks:
                    self._blocks[-1].branch(self._status if word == "then" else True)
                case "case" if len(words) > 2:
                    subject = self.variables.text(words[1].text)
                    self._blocks.append(_Block(False, subject=subject, patterns=()))
                    words = words[2:]
                case "for" if len(words) > 1:
                    self._loop_variable(words)
                    return []
                case "do":
                    self._blocks.append(_Block(None))
                case "fi" | "esac" | "done":
                    del self._blocks[-1:]
                case "{" | "}" | "while" | "until":
                    pass
                case _:
                    break
            words = words[1:]
        return words

    def _loop_variable(self, words: list[Token]) -> None:
        items = [item for word in words[3:] for item in self.variables.words(word.text)]
        self.variables.values[words[1].text] = items[:1] or [UNKNOWN]
        self.guessed[words[1].text] = words[1].line

    def _pattern(self, block: _Block, words: list[Token], end: str) -> None:
        block.patterns = (*(block.patterns or ()), self.variables.text(words[0].text))
        if end == ")":
            matches = any(fnmatchcase(block.subject, pattern) for pattern in block.patterns)
            block.branch(matches or (None if UNKNOWN in block.subject else False))
            block.patterns = None

    def _command(self, words: list[Token], certain: bool) -> bool | None:
        declared = words[0].text in _DECLARATIONS
        rest = [word for word in words[1:] if word.text[0] != "-"] if declared else words
        before = dict(self.variables.values)
        while rest and (found := _ASSIGNMENT.fullmatch(rest[0].text)):
            # `NAME=(a b)` arrives as `NAME=`, `(`, the items and `)`.
            is_array = len(rest) > 1 and rest[1].text == "(" and not found[3]
            end = next((i for i, word in enumerate(rest) if word.text == ")"), 0) if is_array else 0
            self._assign(found, rest[2:end] if is_array else None, rest[0].line, certain)
            rest = rest[end + 1 :]
        if declared or not rest:
            return True
        self.variables.values = before  # in `NAME=x program`, only the program sees it
        command = [Word(text, w.line) for w in rest for text in self.variables.words(w.text)]
        self.commands.append(command)
        return self._test([word.text for word in rest])

    def _assign(
        self, found: re.Match[str], items: list[Token] | None, line: int, certain: bool
    ) -> None:
        name, appends, written = found.groups()
        values = self.variables.values
        if not certain:
            self.guessed.setdefault(name, line)
            if name in values:
                return
        before = values.get(name, []) if appends else []
        if items is None:
            values[name] = ["".join(before[:1]) + self.variables.text(written)]
        else:
            values[name] = before + [t for item in items for t in self.variables.words(item.text)]

    def _test(self, written: list[str]) -> bool | None:
        if written[0] not in ("[", "[[", "test"):
            return {"true": True, "false": False}.get(self.variables.text(written[0]))
        words = [self.variables.text(word) for word in written[1:] if word not in ("]", "]]")]
        if any(UNKNOWN in word for word in words):
            return None
        match words:
            case ["-z" | "-n" as kind, text]:
                return bool(text) == (kind == "-n")
            case [left, "=" | "==" | "!=" as kind, right]:
                return fnmatchcase(left, right) == (kind != "!=")
            case [left, kind, right] if kind in _COMPARISONS and (left + right).isdecimal():
                return _COMPARISONS[kind](int(left or 0), int(right or 0))
        return None


def _not(status: bool | None) -> bool | None:
    return None if status is None else not status


def _statements(stream: Iterator[Token]) -> Iterator[tuple[list[Token], str]]:
    """The words of each simple command, without redirections, and the operator that ends it."""
    words: list[Token] = []
    in_array = False
    for token in stream:
        if not token.is_operator:
            words.append(token)
        elif in_array or (token.text == "(" and words and words[-1].text.endswith("=")):
            words += [token] if token.text in "()" else []
            in_array = token.text != ")"
        elif "<" in token.text or ">" in token.text:
            next(stream, None)
        else:
            yield words, token.text
            words = []
    yield words, ""
