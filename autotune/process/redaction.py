"""The one place that knows what is secret. Whatever is shown or sent passes through `hide`.

A secret is known by its name (`api_key`), by its place (before the `@` of an address) or by its
shape (`sk-…`). Once `remember` has seen one in a config, it is hidden in any text, such as an error
that quotes it bare.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"
_SHORTEST = 6
"""A shorter secret is hidden where it is set, but is not looked for in other text."""

_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|auth|secret|private)?_?(?:key|token)|api_?keys|secrets?"
    r"|pass(?:word|wd|phrase)?|credentials?|auth|authorization|cookies?|headers|"
    r"webhook(?:_url)?|dsn)$"
)
# These name a column or a piece of text.
_HARMLESS = re.compile(
    r"(?:prompt|answer|response|input|label|image|video|audio|fn|metric|sort)_key$"
    r"|(?:bos|eos|pad|unk|stop|start|end|think|per|special)_token$|(?:forward|backward)_pass$"
)
_PLAIN = re.compile(
    r"(?i:|true|false|none|null)|\d{1,5}|-?\d*\.[\de-]+|\$?\{[\w.:]*\}?|\$[A-Z_]+|VALUE\W*"
)
_VALUE = r"""(?P<secret>(?<=")[^"]+|(?<=')[^']+|[^\s"'`,;&)\]}\\]+)"""
_NAMED = [
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]++)(?:=|\\?["']\s*:\s*)\\?["']?{_VALUE}"""),
    re.compile(rf"""(?<![\w-])(?P<name>--[\w-]+) +(?!-)["']?{_VALUE}"""),
    # In a sentence, a word after a colon is seldom a secret unless it holds a digit.
    re.compile(rf"""(?<![\w-])(?P<name>[\w-]++): *["']?(?=[^\s\d]{{0,99}}\d)(?=\S{{8}}){_VALUE}"""),
]
_SHAPED = [
    re.compile(pattern)
    for pattern in (
        r"""://(?P<secret>[^\s/"']+)@""",
        r"""[?&](?<=\S.)(?![\w-]*version=)[\w.-]+=(?P<secret>[^\s&#"'`]{6,})""",
        r"""(?:://hooks\.[\w.-]+|/webhook\w*|api\.telegram\.org)/(?P<secret>[^\s"'`]+)""",
        r"\b(?:Bearer|Authorization: *(?:Basic|Token)) +(?P<secret>[\w.~+/=-]{8,})",
        r"\b(?P<secret>(?:sk-|xox[a-z]-)[\w-]{12,}|(?:hf|gh[a-z])_[A-Za-z0-9]{20,}|AKIA[A-Z0-9]{16})",
    )
]

_remembered: set[str] = set()
_settings: set[str] = set()
"""A pattern for each secret setting as a file would hold it, however short or plain its value."""
_Data = TypeVar("_Data")


def hide(data: _Data, name: str = "", *, wholly: bool = False) -> _Data:
    """Text or JSON data without its secrets. `name` is its key; with `wholly`, all is secret."""
    wholly = wholly or is_secret_name(name)
    shown: Any = data
    if isinstance(data, Mapping):
        shown = {key: hide(item, str(key), wholly=wholly) for key, item in data.items()}
    elif isinstance(data, list | tuple):
        shown = [hide(item, flag, wholly=wholly) for flag, item in _with_flags(data)]
    elif wholly and _could_be_secret(data):
        shown = HIDDEN
    elif isinstance(data, str):
        shown = _hide_in_text(data)
    return cast(_Data, shown)


def remember(data: object, name: str = "", *, wholly: bool = False) -> None:
    """From now on, hide the secrets of this setting wherever this process would show them."""
    named = is_secret_name(name)
    if isinstance(data, Mapping):
        for key, item in data.items():
            remember(item, str(key), wholly=wholly or named)
    elif isinstance(data, list | tuple):
        for flag, item in _with_flags(data):
            remember(item, flag or name, wholly=wholly)
    elif _could_be_secret(data):
        text = str(data)
        found = [text[start:end] for start, end in _spans(text)]
        # An environment also holds paths and plain words, which an error should still show.
        if named or (wholly and re.fullmatch(r"(?![/~.])(?=.*\d|.{16})\S+", text)):
            found += [text, re.sub(r"^\w+://[^/]*/?", "", text)]
        if wholly or found:
            _settings.add(rf"{re.escape(name.rpartition('.')[2])}\W+{re.escape(text)}")
        if name.endswith("_env"):
            found.append(os.environ.get(text, "").strip())
        for secret in found:
            forms = (secret, quote(secret, safe=""), unquote(secret), json.dumps(secret)[1:-1])
            _remembered.update(form for form in forms if len(form) >= _SHORTEST)


def file_mode(text: str | None = None) -> int:
    """For a new file, before the umask. Without `text`, it may come to hold any secret setting."""
    if text is None:
        return 0o600 if _settings else 0o666
    known = any(secret in text for secret in _remembered.copy())
    return 0o600 if known or any(re.search(one, text) for one in _settings.copy()) else 0o666


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_NAME.search(words)) and not _HARMLESS.search(words)


def _could_be_secret(value: object) -> bool:
    """Switches, small numbers and placeholders such as `{name}`, `$NAME` or `VALUE` are none."""
    if isinstance(value, str):
        return not _PLAIN.fullmatch(value)
    return isinstance(value, int) and len(str(value)) >= _SHORTEST


def _with_flags(items: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Each item with the option before it, as in `["--token", "abc"]`."""
    for before, item in zip(["", *items], items, strict=False):
        is_value = re.fullmatch(r"--?[A-Za-z][\w.-]*", str(before)) and not str(item).startswith(
            "--"
        )
        yield (before if is_value else ""), item


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _SHAPED:
        yield from (found.span("secret") for found in pattern.finditer(text))
    # These try every word, which a report of much prose would feel.
    for pattern in _NAMED if any(mark in text for mark in ("=", ":", "--")) else ():
        position = 0
        while found := pattern.search(text, position):
            position = found.start("secret")  # a harmless value may hold another pair
            if is_secret_name(found["name"]) and _could_be_secret(found["secret"]):
                yield found.span("secret")


@cache
def _remember_environment() -> None:
    remember([value for name, value in os.environ.items() if is_secret_name(name)], wholly=True)


def _hide_in_text(text: str) -> str:
    _remember_environment()
    for secret in sorted(_remembered.copy(), key=len, reverse=True):
        if secret[:_SHORTEST] in text:
            text = text.replace(secret, HIDDEN)
            # A long message may have been cut short in the middle of it.
            for cut in re.findall(rf"{re.escape(secret[:_SHORTEST])}\S*?(?=…|\.\.\.)", text):
                text = text.replace(cut, HIDDEN) if secret.startswith(cut) else text
    pieces, shown = [], 0
    for start, end in sorted(_spans(text)):
        if start >= shown:
            pieces += [text[shown:start], HIDDEN]
        shown = max(shown, end)
    return "".join([*pieces, text[shown:]])
