"""Lists the commands that a shell script would run, following its variables and plain tests.

Where only running it could tell which branch is taken, every such branch is followed, and a
variable on which they disagree is marked `UNKNOWN`. A status of `None` means the same.
"""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from autotune.outside.verl.shell_words import UNKNOWN, UNSET, ShellError, Token, Variables

_MAX_WORK = 200_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

Status = bool | None
Step = Callable[[], Status]
"""Follows one statement."""


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    line: int


class Shell:
    def __init__(self, parse: Callable[[str], Step]) -> None:
        self.parse = parse
        self.variables = Variables(self._output_of)
        self.commands: list[list[Word]] = []
        self.undecided: dict[str, int] = {}
        """The variables in tests that could not be decided, each with the test's line."""
        self.taken_as_empty: set[str] = set()
        """The variables in tests that nothing has set."""
        self.functions: dict[str, Step] = {}
        self._locals: list[dict[str, list[str] | None]] = [{}]
        self._work = self._doubts = 0

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise ShellError(f"it takes over {_MAX_WORK:,} steps to follow, the limit")

    def _saved(self) -> dict[str, list[str]]:
        self._spend(len(self.variables.values) // 20)
        return dict(self.variables.values)

    def chain(self, links: list[tuple[str, Step]]) -> Status:
        """Each statement comes with the operator before it."""
        self._spend(1 + len(links))
        status: Status = True
        for joint, step in links:
            follows = {"&&": status, "||": _not(status)}.get(joint, True)
            if follows is not False:
                status = step() if follows else self.choose([(lambda: None, step)])
        return status

    def subshell(self, body: Step) -> Status:
        before, self.variables.values = self.variables.values, self._saved()
        status = body()
        self.variables.values = before
        return status

    def each(self, name: str, items: list[Token], body: Step) -> None:
        for item in [text for word in items for text in self.variables.words(word.text)]:
            self.variables.values[name] = [item]
            self.choose([(partial(_known, item), body)])

    def choose(self, branches: Iterable[tuple[Step, Step]]) -> Status:
        """Follow the first branch whose test holds, and every earlier one whose test might."""
        outcomes, status = [], None
        for test, body in branches:
            if holds := test():
                status = body()
                break
            if holds is None:
                self._doubts += 1
                before = self._saved()
                body()
                outcomes.append(self.variables.values)
                self.variables.values = before
        last = self.variables.values
        for other in reversed(outcomes):
            for name in last.keys() | other.keys():
                if last.get(name) != other.get(name):
                    last[name] = _either(other.get(name, []), last.get(name, []))
        return None if outcomes else status

    def _output_of(self, text: str) -> str:
        """What `$(text)` gives, where it only echoes."""
        commands, self.commands, doubts = self.commands, [], self._doubts
        self.subshell(self.parse(text))
        printed = [_printed([word.text for word in command]) for command in self.commands]
        self.commands = commands
        return "".join(printed).rstrip("\n") if self._doubts == doubts else UNKNOWN

    def command(self, words: list[Token]) -> Status:
        declared = words[0].text if words and words[0].text in _DECLARATIONS else None
        rest = [word for word in words[1:] if word.text[0] != "-"] if declared else words
        before: dict[str, list[str] | None] = {}
        while rest and ((found := _ASSIGNMENT.fullmatch(rest[0].text)) or declared):
            is_array = len(rest) > 1 and rest[1].text == "("
            end = next(i for i, word in enumerate(rest) if word.text == ")") if is_array else 0
            if found:
                before.setdefault(found[1], self.variables.values.get(found[1]))
                self._assign(found, rest[2:end] if is_array else None)
            rest = rest[end + 1 :]
        if declared == "local":
            self._locals[-1] = before | self._locals[-1]
        if not rest:
            return True
        self._restore(before)  # in `NAME=x program`, only the program sees it
        command = [Word(text, w.line) for w in rest for text in self.variables.words(w.text)]
        if not command:
            return True
        if command[0].text in self.functions:
            return self._call(command)
        self.commands.append(command)
        if command[0].text in ("[", "[[", "test"):
            return self._tested(rest[1:], _test)
        return self._builtin([word.text for word in command])

    def _assign(self, found: re.Match[str], items: list[Token] | None) -> None:
        name, index, appends, written = found.groups()
        values = self.variables.values
        if items is None:
            new = [self.variables.text(written)]
        else:
            new = [text for item in items for text in self.variables.words(item.text)]
        before = values.get(name, [])
        if index:
            new = _either(before, new)
        elif appends:
            new = ["".join(before[:1] + new)] if items is None else before + new
        values[name] = new

    def _restore(self, before: dict[str, list[str] | None]) -> None:
        for name, value in before.items():
            self.variables.values.pop(name, None)
            if value is not None:
                self.variables.values[name] = value

    def _call(self, command: list[Word]) -> Status:
        self._locals.append({"@": self.variables.values.get("@")})
        self.variables.values["@"] = [word.text for word in command[1:]]
        self.functions[command[0].text]()
        self._restore(self._locals.pop())
        return None

    def _builtin(self, words: list[str]) -> Status:
        values = self.variables.values
        match words:
            case ["shift", *count]:
                values["@"] = values.get("@", [])[
                    int(count[0]) if "".join(count).isdecimal() else 1 :
                ]
            case ["unset", *names]:
                self._restore(dict.fromkeys(names))
            case ["read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                values.update({name: [UNKNOWN] for name in names if name.isidentifier()})
            case ["let", *terms]:
                changed = re.findall(r"(\w+) ?(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(terms))
                values.update({name: [UNKNOWN] for name in changed})
            case [_, "-c", "import torch_npu"]:
                return False  # how verl's scripts tell an Ascend NPU, which we do not run on
        return {"true": True, ":": True, "echo": True, "false": False}.get(words[0])

    def matches(self, subject: Token, patterns: list[Token]) -> Status:
        return self._tested([subject, *patterns], _case_matches)

    def _tested(self, written: list[Token], test: Callable[[list[str]], Status]) -> Status:
        self.variables.unset.clear()
        status = test([self.variables.text(word.text).replace(UNSET, "") for word in written])
        self.taken_as_empty |= self.variables.unset
        if status is None:
            for word in written:
                for name in re.findall(r"\$\{?([A-Za-z_]\w*)", word.text):
                    self.undecided.setdefault(name, word.line)
        return status


def negated(step: Step) -> Status:
    return _not(step())


def _not(status: Status) -> Status:
    return None if status is None else not status


def _known(text: str) -> Status:
    return None if UNKNOWN in text else True


def _either(first: list[str], second: list[str]) -> list[str]:
    """A variable that holds one of two values. Every override that it may hold keeps its key."""
    shared = [item for item in first if item in second]
    others = [word for item in first + second if item not in shared for word in item.split()]
    doubted = dict.fromkeys(
        word.partition("=")[0] + f"={UNKNOWN}" for word in others if "=" in word
    )
    if (
        len(first) <= 1
        and len(second) <= 1
        and not any(key[0] == "+" or "." in key for key in doubted)
    ):
        return [UNKNOWN]
    return [*shared, " ".join(doubted) or UNKNOWN]


def _printed(words: list[str]) -> str:
    match words:
        case ["echo", *rest] if not rest or rest[0][:1] != "-":
            return " ".join(rest) + "\n"
        case ["pwd"]:
            return "."
        case ["[" | "[[" | "test" | "true" | "false", *_] | [_, "-c", "import torch_npu"]:
            return ""
    return UNKNOWN


def _case_matches(words: list[str]) -> Status:
    subject, *patterns = words
    if UNKNOWN in "".join(words):
        return "*" in patterns or None
    return any(fnmatchcase(subject, pattern) for pattern in patterns)


def _test(words: list[str]) -> Status:
    words = words[:-1] if words[-1:] == ["]"] else words
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if "(" not in words and (at := next((i for i, w in enumerate(words) if w in joints), 0)):
            sides = (_test(words[:at]), _test(words[at + 1 :]))
            return decisive if decisive in sides else None if None in sides else not decisive
    if any(UNKNOWN in word for word in words):
        return None
    match words:
        case ["!", *rest] if rest:
            return _not(_test(rest))
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as kind, right]:
            return fnmatchcase(left, right) == (kind != "!=")
        case [left, kind, right] if kind in _COMPARISONS and (left + right).isdecimal():
            return _COMPARISONS[kind](int(left or 0), int(right or 0))
    return None
