"""Parses a shell script into calls on a `Shell`, so that following it is calling the result."""

from dataclasses import replace
from functools import partial

from autotune.outside.verl.shell_script import Shell, Step, negated
from autotune.outside.verl.shell_words import UNKNOWN, ShellError, Token, tokens


def follow(text: str) -> Shell:
    """The shell once it has been through `text`, with the commands that it would have run."""
    shell = Shell(lambda inner: _Parser(inner, shell).chain(""))
    shell.parse(text)()
    return shell


class _Parser:
    def __init__(self, text: str, shell: Shell) -> None:
        self._tokens = [*tokens(text), Token("", text.count("\n") + 1, is_operator=True)]
        self._shell, self._position = shell, 0

    def chain(self, *ends: str) -> Step:
        links, joint = [], ";"
        while (token := self._peek()).text not in ends:
            if token.text in ("\n", ";", "&", "|", "&&", "||"):
                joint = joint if self._next().text == "\n" else token.text
            elif not token.text:
                raise ShellError(f"`{ends[-1]}` is missing (line {token.line})")
            elif token.text in (")", "}", "fi", "esac", "done", "then", ";;", ";;&"):
                raise ShellError(f"`{token.text}` is out of place (line {token.line})")
            else:
                links.append((joint, self._statement()))
                joint = ";"
        return partial(self._shell.chain, links)

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> Token:
        self._position += 1
        return self._peek(-1)

    def _up_to(self, end: str) -> Step:
        chain = self.chain(end)
        self._next()
        return chain

    def _words_up_to(self, end: str) -> list[Token]:
        """Operators too, as far as an `end` that is outside any brackets."""
        words, depth, line = [], 0, self._peek().line
        while (token := self._next()).text != end or depth:
            if not token.text:
                raise ShellError(f"`{end}` is missing (from line {line})")
            depth += {"(": 1, ")": -1}.get(token.text, 0)
            words += [token] * (token.text != "\n")
        return words

    def _statement(self) -> Step:
        first, shell = self._next(), self._shell
        match first.text:
            case "!":
                return partial(negated, self._statement())
            case "(" if self._peek().text == "(":
                return partial(shell.command, [replace(first, text="let"), *self._words_up_to(")")])
            case "(":
                return partial(shell.subshell, self._up_to(")"))
            case "{":
                return self._up_to("}")
            case "[[":
                return partial(shell.command, [first, *self._words_up_to("]]")])
            case "if" | "case":
                return partial(shell.choose, self._if() if first.text == "if" else self._case())
            case "for" | "while" | "until":
                return self._loop(first)
        if first.text == "function" or (
            self._peek().text + self._peek(1).text == "()" and "=" not in first.text
        ):
            name = self._next() if first.text == "function" else first
            while self._peek().text in ("(", ")", "\n"):
                self._next()
            return partial(shell.functions.update, {name.text: self._statement()})
        self._position -= 1
        return partial(shell.command, self._simple())

    def _if(self) -> list[tuple[Step, Step]]:
        branches, keyword = [], "if"
        while keyword != "fi":
            condition = (lambda: True) if keyword == "else" else self._up_to("then")
            branches.append((condition, self.chain("elif", "else", "fi")))
            keyword = self._next().text
        return branches

    def _case(self) -> list[tuple[Step, Step]]:
        subject, branches = self._next(), list[tuple[Step, Step]]()
        self._words_up_to("in")
        while self._peek().text != "esac":
            if self._peek().text in ("\n", "(", ";;"):
                self._next()
            else:
                patterns = [word for word in self._words_up_to(")") if not word.is_operator]
                matches = partial(self._shell.matches, subject, patterns)
                branches.append((matches, self.chain(";;", "esac")))
        self._next()
        return branches

    def _loop(self, keyword: Token) -> Step:
        shell = self._shell
        if keyword.text == "for":
            head = [word for word in self._words_up_to("do") if word.text != ";"]
            if len(head) > 1 and head[1].text == "in":
                return partial(shell.each, head[0].text, head[2:], self._up_to("done"))
            test: Step = partial(shell.command, [replace(keyword, text="let"), *head])
        else:
            test = self._up_to("do")
            test = partial(negated, test) if keyword.text == "until" else test
        # How often the body runs is left in doubt, unless that is never.
        return partial(
            shell.choose, [(lambda: False if test() is False else None, self._up_to("done"))]
        )

    def _simple(self) -> list[Token]:
        """Without redirections. `NAME=(a b)` is `NAME=`, `(`, the items and `)`."""
        words: list[Token] = []
        while not (token := self._peek()).is_operator or set(token.text) & set("(<>"):
            self._next()
            if token.text == "(":
                inside = [token, *self._words_up_to(")"), self._peek(-1)]
                is_array = words and words[-1].text.endswith("=")
                words += inside if is_array else [Token(UNKNOWN, token.line)]
            elif not token.is_operator:
                words.append(token)
            elif self._peek().text != "(":
                self._next()
        return words
