"""Lists a shell script's commands, with its variables filled in.

A `case` on a known word is decided, since verl's own scripts choose their device by one. A variable
that is set under any other condition, or in a loop or a function, is `UNKNOWN`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

from autotune.outside.verl.shell_words import UNKNOWN, UNSET, ShellError, Variables, Word, tokens

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_LOOPS = dict.fromkeys(("for", "while", "until"), "done")
_CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")", **_LOOPS}


class Command(NamedTuple):
    words: list[Word]
    sure: bool
    """Whether it runs exactly once."""
    deferred: bool
    """Whether it may be a function's, and so run at any later time."""


@dataclass
class _Block:
    closer: str
    subject: str | None = UNKNOWN
    """The word of a `case`, until an arm has taken it."""
    runs: bool | None = None
    """Whether the present arm does, where that is known."""

    def enter_arm(self, patterns: list[str]) -> None:
        if self.subject is None:
            self.runs = False
        elif UNKNOWN in self.subject + "".join(patterns):
            self.subject, self.runs = UNKNOWN, None
        else:
            self.runs = any(fnmatchcase(self.subject, pattern) for pattern in patterns)
            self.subject = None if self.runs else self.subject


def follow(text: str) -> list[Command]:
    if re.search(r"\w *\(\)\s*\(", text):
        raise ShellError("a function's body is in round brackets; put it in curly ones")
    variables, commands = Variables(), []
    for command in _statements(text, variables):
        variables.sure, variables.deferred = command.sure, command.deferred
        written = _after_assignments(command.words, variables)
        if words := [Word(text, w.line) for w in written for text in variables.words(w.text)]:
            commands.append(command._replace(words=words))
            _builtin([word.text for word in words], variables)
    return commands


def _statements(text: str, variables: Variables) -> Iterator[Command]:
    """As written, without redirections. An array is its `NAME=`, a `(` and its items."""
    words: list[Word] = []
    blocks: list[_Block] = []
    chained = redirected = False
    stream = tokens(text + "\n;")
    for token in stream:
        starts = not words or words[0].text == "function"
        if token.is_operator and set(token.text) & set("<>"):
            redirected = True
        elif token.text == "(" and words and words[-1].text.endswith("="):
            words += [token, *_words_up_to(stream, ")")]
        elif token.is_operator or (starts and token.text in (*_CLOSERS, *_CLOSERS.values())):
            sure, closers = not chained and all(b.runs for b in blocks), [b.closer for b in blocks]
            if words and all(block.runs is not False for block in blocks):
                arithmetic = [Word("let", token.line)] * (closers[-2:] == [")", ")"])
                yield Command(arithmetic + words, sure, "}" in closers)
            chained = token.text in ("&&", "||") or (chained and token.text == "\n" and not words)
            words, redirected = [token] * (token.text == "for"), False
            _nest(token, blocks, stream, variables, sure=sure)
        elif redirected:
            redirected = False
        elif words or token.text not in ("then", "elif", "else", "do", "!"):
            words.append(token)
    if blocks:
        raise ShellError(f"`{blocks[-1].closer}` is missing")


def _nest(
    token: Word, blocks: list[_Block], stream: Iterator[Word], variables: Variables, *, sure: bool
) -> None:
    """Open or close a block, or go on to the next arm of a `case`."""
    if token.text in _CLOSERS:
        blocks.append(_Block(_CLOSERS[token.text]))
    elif token.text in _CLOSERS.values() or token.text.startswith(";;"):
        if not blocks or blocks[-1].closer != token.text.replace(";;", "esac"):
            raise ShellError(f"`{token.text}` is out of place (line {token.line})")
        if token.text != ";;":
            blocks.pop()
    if token.text == "case":
        subject = "".join(variables.text(word.text) for word in _words_up_to(stream, "in"))
        blocks[-1].subject = subject.replace(UNSET, "") if sure else UNKNOWN
    if token.text in ("case", ";;"):
        if patterns := _words_up_to(stream, ")", "esac"):
            blocks[-1].enter_arm([variables.text(word.text) for word in patterns])
        else:
            blocks.pop()


def _words_up_to(stream: Iterator[Word], *ends: str) -> list[Word]:
    return [
        one for one in takewhile(lambda one: one.text not in ends, stream) if not one.is_operator
    ]


def _after_assignments(words: list[Word], variables: Variables) -> list[Word]:
    """In `NAME=x program`, only the program sees the value."""
    split = next((at for at, word in enumerate(words) if word.text == "("), len(words))
    written, items = words[:split], words[split + 1 :]
    matches = [_ASSIGNMENT.fullmatch(word.text) for word in written]
    if not all(matches) and words[0].text not in _DECLARATIONS:
        return written[matches.index(None) :]
    for found in filter(None, matches):
        name, index, appends, value = found.groups()
        before, new = variables.values.get(name, []), [variables.text(value)]
        if found is matches[-1] and split < len(words):
            new = before * bool(appends) + [t for item in items for t in variables.words(item.text)]
        elif appends:
            new = ["".join(before[:1] + new), *before[1:]]
        variables.assign(name, new, sure=not index)
    return []


def _builtin(words: list[str], variables: Variables) -> None:
    lost: list[str] = []
    match words:
        case ["for", name, "in", *items]:
            variables.assign(name, items)
        case ["set", "--", *items]:
            variables.assign("@", items, sure=False)
        case ["unset" | "read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
            lost = names
        case ["let" | "eval", *terms]:
            lost = re.findall(r"(\w+) ?(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(terms))
    for name in lost:
        variables.assign(name, [UNKNOWN])
