"""The settings that a job printed before its first step: a config dump, or its command line."""

import re

_SETTING = re.compile(
    r"""(?:['"](\w+)['"]: |(?<![\w./-])([\w.]+)=|--([\w.-]+)[ =]|^(\w+)(?: \.{3,}|:) )"""
    r"""['"]?([\w.+-]+)(?![\w.+(/-])"""
)
_OTHER_MODELS = re.compile(r"critic|\bref\.|reward_model")
_MOST_LINES, _LONGEST_LINE = 20_000, 50_000


class PrintedSettings(dict[str, str]):
    """By the last part of each name, in lower case. The first wins, since the actor comes first."""

    lines = 0

    def feed(self, line: str) -> None:
        self.lines += 1
        if self.lines <= _MOST_LINES:
            for *names, value in _SETTING.findall(line[:_LONGEST_LINE]):
                if not _OTHER_MODELS.search(name := "".join(names)):
                    self.setdefault(last_name(name), value.lower())


def last_name(name: str) -> str:
    """`kl_coef`, for `--kl-coef` and for `algorithm.kl_ctrl.kl_coef`."""
    return name.rpartition(".")[2].lstrip("-").replace("-", "_").lower()
