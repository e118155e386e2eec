"""Parses the words of a shell script into its statements."""

from dataclasses import dataclass, replace

from autotune.outside.verl.shell_words import UNKNOWN, ShellError, Token, tokens


@dataclass(frozen=True)
class Simple:
    words: list[Token]
    """Without redirections. `NAME=(a b)` is `NAME=`, `(`, the items and `)`."""


@dataclass(frozen=True)
class Chain:
    links: list[tuple[str, "Statement"]]
    """Each statement with the operator before it."""
    subshell: bool = False


@dataclass(frozen=True)
class Not:
    statement: "Statement"


@dataclass(frozen=True)
class If:
    branches: list[tuple[Chain, Chain]]
    """Each condition with its body. That of `else` is empty."""


@dataclass(frozen=True)
class Case:
    subject: Token
    branches: list[tuple[list[Token], Chain]]


@dataclass(frozen=True)
class For:
    name: str
    items: list[Token]
    body: Chain


@dataclass(frozen=True)
class While:
    condition: "Statement"
    body: Chain


@dataclass(frozen=True)
class ShellFunction:
    name: str
    body: "Statement"


Statement = Simple | Chain | Not | If | Case | For | While | ShellFunction


def parse(text: str) -> Chain:
    return _ShellParser(text).chain("")


class _ShellParser:
    def __init__(self, text: str) -> None:
        self._tokens = [*tokens(text), Token("", text.count("\n") + 1, is_operator=True)]
        self._position = 0

    def chain(self, *ends: str) -> Chain:
        links, joint = [], ";"
        while (token := self._peek()).text not in ends:
            if token.text in ("\n", ";", "&", "|", "&&", "||"):
                joint = joint if self._next().text == "\n" else token.text
            elif token.text in ("", ")", "}", "fi", "esac", "done", "then", ";;", ";;&"):
                problem = (
                    f"`{token.text}` is out of place" if token.text else f"`{ends[-1]}` is missing"
                )
                raise ShellError(f"{problem} (line {token.line})")
            else:
                links.append((joint, self._statement()))
                joint = ";"
        return Chain(links)

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> Token:
        self._position += 1
        return self._peek(-1)

    def _up_to(self, end: str) -> Chain:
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

    def _statement(self) -> Statement:
        first = self._next()
        match first.text:
            case "!":
                return Not(self._statement())
            case "(" if self._peek().text == "(":
                return Simple([replace(first, text="let"), *self._words_up_to(")")])
            case "(" | "{":
                return replace(
                    self._up_to("}" if first.text == "{" else ")"), subshell=first.is_operator
                )
            case "[[":
                return Simple([first, *self._words_up_to("]]")])
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for" | "while" | "until":
                return self._loop(first)
        if first.text == "function" or (
            self._peek().text + self._peek(1).text == "()" and "=" not in first.text
        ):
            name = self._next() if first.text == "function" else first
            while self._peek().text in ("(", ")", "\n"):
                self._next()
            return ShellFunction(name.text, self._statement())
        self._position -= 1
        return self._simple()

    def _if(self) -> If:
        branches, keyword = [], "if"
        while keyword != "fi":
            condition = Chain([]) if keyword == "else" else self._up_to("then")
            branches.append((condition, self.chain("elif", "else", "fi")))
            keyword = self._next().text
        return If(branches)

    def _case(self) -> Case:
        subject, branches = self._next(), []
        self._words_up_to("in")
        while self._peek().text != "esac":
            if self._peek().text in ("\n", "(", ";;"):
                self._next()
            else:
                patterns = [word for word in self._words_up_to(")") if not word.is_operator]
                branches.append((patterns, self.chain(";;", "esac")))
        self._next()
        return Case(subject, branches)

    def _loop(self, keyword: Token) -> Statement:
        if keyword.text != "for":
            condition = self._up_to("do")
            return While(
                Not(condition) if keyword.text == "until" else condition, self._up_to("done")
            )
        head = [word for word in self._words_up_to("do") if word.text != ";"]
        if len(head) > 1 and head[1].text == "in":
            return For(head[0].text, head[2:], self._up_to("done"))
        return While(Simple([replace(keyword, text="let"), *head]), self._up_to("done"))

    def _simple(self) -> Simple:
        words: list[Token] = []
        while not (token := self._peek()).is_operator or set(token.text) & set("(<>"):
            self._next()
            if token.text == "(":
                inside = self._words_up_to(")")
                is_array = words and words[-1].text.endswith("=")
                words += (
                    [token, *inside, self._peek(-1)] if is_array else [Token(UNKNOWN, token.line)]
                )
            elif not token.is_operator:
                words.append(token)
            elif self._peek().text != "(":
                self._next()
        return Simple(words)
