"""Lists the commands that a shell script would run, following its variables and plain tests.

Where we cannot be sure that a block runs exactly once, and to its end, it is followed once, and
whatever it set is `UNKNOWN` afterwards. That covers loops, functions and undecided branches.
"""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from autotune.outside.verl.shell_words import UNKNOWN, UNSET, ShellError, Variables, Word, tokens

NO, MAYBE, YES = 0, 0.5, 1
"""Whether a command succeeds, or is reached. So `min` is "and", `max` is "or", `1 -` is "not"."""

_MAX_WORK = 200_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


def follow(text: str) -> list[list[Word]]:
    shell = _Shell(text)
    shell.block(YES, "")
    return shell.commands


class _Shell:
    def __init__(self, text: str) -> None:
        self.commands: list[list[Word]] = []
        self._tokens = [*tokens(text), Word("", text.count("\n") + 1, is_operator=True)]
        self._variables = Variables()
        self._functions: dict[str, int] = {}
        """Where each one's body begins."""
        self._position = self._work = self._loops = 0

    def block(self, reached: float, *ends: str) -> float:
        """The statements up to one of `ends`."""
        return self._as_far_as(reached, lambda: self._chain(ends))

    def _as_far_as(self, reached: float, read: Callable[[], float]) -> float:
        """What is not reached is read all the same, and then taken back."""
        values, count = self._variables.values, len(self.commands)
        before = dict(values)
        self._work += len(values) // 20
        status = read()
        if reached == NO:
            del self.commands[count:]
        if reached == NO and not self._loops:  # A later round of a loop may still reach it.
            values.clear()
            values.update(before)
        elif reached != YES:
            for name in before.keys() | values.keys():
                if before.get(name) is not values.get(name):
                    values[name] = _either(before.get(name, []), values.get(name, []))
        return status

    def _peek(self, ahead: int = 0) -> Word:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> Word:
        self._position, self._work = self._position + 1, self._work + 1
        if self._work > _MAX_WORK:
            raise ShellError(f"it takes over {_MAX_WORK:,} steps to follow, the limit")
        return self._peek(-1)

    def _skip(self, *texts: str) -> Word:
        while self._peek().text in texts:
            self._next()
        return self._peek()

    def _words_up_to(self, end: str) -> list[Word]:
        """Operators too, as far as an `end` that is outside any brackets."""
        words, depth, line = [], 0, self._peek().line
        while (token := self._next()).text != end or depth:
            if not token.text:
                raise ShellError(f"`{end}` is missing (from line {line})")
            depth += {"(": 1, ")": -1}.get(token.text, 0)
            words += [token] * (token.text != "\n")
        return words

    def _chain(self, ends: tuple[str, ...]) -> float:
        status: float = YES
        while (token := self._skip("\n", ";", "&", "|")).text not in ends:
            if not token.text:
                raise ShellError(f"`{ends[-1]}` is missing (line {token.line})")
            if token.text in (")", "}", "fi", "esac", "done", "then", ";;", ";;&"):
                raise ShellError(f"`{token.text}` is out of place (line {token.line})")
            self._skip("&&", "||", "\n")
            if token.text == "&&":
                status = min(status, self._as_far_as(status, self._statement))
            elif token.text == "||":
                status = max(status, self._as_far_as(1 - status, self._statement))
            else:
                status = self._statement()
        self._next()
        return status

    def _statement(self) -> float:
        first = self._next()
        match first.text, self._peek().text, self._peek(1).text:
            case "!", _, _:
                return 1 - self._statement()
            case "(", "(", _:
                self._run(["let", *(word.text for word in self._words_up_to(")"))])
            case "(", _, _:
                return self.block(MAYBE, ")")
            case "{", _, _:
                return self.block(YES, "}")
            case "[[", _, _:
                return _test(self._texts(self._words_up_to("]]")))
            case "if", _, _:
                self._if()
            case "case", _, _:
                self._case()
            case "for" | "while" | "until", _, _:
                self._loop(first.text)
            case ("function", name, _) | (name, "(", ")") if "=" not in name:
                self._skip(name, "(", ")", "\n")
                if self._functions.setdefault(name, self._position) != self._position:
                    raise ShellError(f"`{name}` is defined twice (line {first.line})")
                self._as_far_as(NO, self._statement)
            case _:
                self._position -= 1
                return self._command()
        return MAYBE

    def _if(self) -> None:
        reached: float = YES
        while (keyword := self._peek(-1).text) != "fi":
            holds = YES if keyword == "else" else self.block(reached, "then")
            self.block(min(reached, holds), "elif", "else", "fi")
            reached = min(reached, 1 - holds)

    def _case(self) -> None:
        subject, reached = " ".join(self._texts(self._words_up_to("in"))), float(YES)
        while self._skip("\n", "(").text != "esac":
            patterns = self._texts([one for one in self._words_up_to(")") if not one.is_operator])
            holds = max((_test([subject, "==", pattern]) for pattern in patterns), default=NO)
            self.block(min(reached, holds), ";;", "esac")
            reached = min(reached, 1 - holds)
            if self._peek(-1).text == "esac":
                return
        self._next()

    def _loop(self, keyword: str) -> None:
        reached = MAYBE
        if keyword != "for":
            holds = self.block(YES, "do")
            reached = min(MAYBE, holds if keyword == "while" else 1 - holds)
        elif (head := self._words_up_to("do")) and head[0].text != "(":
            self._variables.values[head[0].text] = _either([], self._texts(head))
        else:
            self._run(["let", *(word.text for word in head)])
        self._loops += reached != NO
        self.block(reached, "done")
        self._loops -= reached != NO

    def _command(self) -> float:
        """Without its redirections. In `NAME=x program`, only the program sees the value."""
        words: list[Word] = []
        before, declares = dict(self._variables.values), self._peek().text in _DECLARATIONS
        self._work += len(before) // 20
        while not (token := self._peek()).is_operator or set(token.text) & set("(<>"):
            found = _ASSIGNMENT.fullmatch(self._next().text)
            if found and (declares or not words):
                self._assign(*found.groups())
            elif token.text == "(":
                self._words_up_to(")")
            elif not token.is_operator:
                words.append(token)
            elif self._peek().text != "(":
                self._next()
        if declares or not words:
            return YES
        self._variables.values.clear()
        self._variables.values.update(before)
        if words[0].text in ("[", "test"):
            return _test(self._texts([word for word in words[1:] if word.text != "]"]))
        command = [Word(text, w.line) for w in words for text in self._variables.words(w.text)]
        if command and command[0].text not in self._functions:
            self.commands.append(command)
        return self._run([word.text for word in command])

    def _assign(self, name: str, index: str | None, appends: str, written: str) -> None:
        values = self._variables.values
        before, new = values.get(name, []), [self._variables.text(written)]
        if self._peek().text == "(":
            self._next()
            items = self._words_up_to(")")
            new = [text for item in items for text in self._variables.words(item.text)]
            new = before + new if appends else new
        elif appends:
            new = ["".join(before[:1] + new), *before[1:]]
        values[name] = _either(before, new) if index else new

    def _run(self, words: list[str]) -> float:
        values, lost = self._variables.values, []
        match words:
            case [name, *arguments] if name in self._functions:
                place, outer = self._position, values.get("@", [])
                self._position, values["@"] = self._functions[name], arguments
                self._as_far_as(MAYBE, self._statement)
                self._position, values["@"] = place, outer
            case ["shift", *_] if not values.get("@"):
                pass
            case ["shift", *rest] | ["set", "--", *rest]:
                values["@"] = _either(values.get("@", []), rest)
            case ["unset", *names]:
                for name in names:
                    values.pop(name, None)
            case ["read" | "mapfile" | "readarray", *names] | ["printf", "-v", *names]:
                lost = names
            case ["let" | "eval", *terms]:
                lost = re.findall(r"(\w+) ?(?:[-+*/]?=(?!=)|\+\+|--)", " ".join(terms))
            case ["true" | ":" | "echo" | "false" as name, *_]:
                return name != "false"
        values.update({name: [UNKNOWN] for name in lost})
        return MAYBE

    def _texts(self, words: list[Word]) -> list[str]:
        return [self._variables.text(word.text).replace(UNSET, "") for word in words]


def _either(before: list[str], after: list[str]) -> list[str]:
    """A variable that holds one of two values. Every override that it may hold keeps its key."""
    grew = len(after) > len(before) and after[: len(before)] == before
    kept, doubted = (before, after[len(before) :]) if grew else ([], before + after)
    keys = dict.fromkeys(re.findall(r"(?<!\S)[^\s=]+\.[^\s=]+=", " ".join(doubted)))
    return [*kept, " ".join(key + UNKNOWN for key in keys) or UNKNOWN]


def _test(words: list[str]) -> float:
    for joints, join in ((("||", "-o"), max), (("&&", "-a"), min)):
        if "(" not in words and (at := next((i for i, w in enumerate(words) if w in joints), 0)):
            return join(_test(words[:at]), _test(words[at + 1 :]))
    if any(UNKNOWN in word for word in words):
        return MAYBE
    match words:
        case ["!", *rest] if rest:
            return 1 - _test(rest)
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as kind, right]:
            return fnmatchcase(left, right) == (kind != "!=")
        case [left, kind, right] if kind in _COMPARISONS and (left + right).isdecimal():
            return bool(getattr(operator, kind[1:])(int(left or 0), int(right or 0)))
    return MAYBE
