"""The checkpoints that a log says were saved, and not since removed."""

import re

from autotune.outside.logs.log_format import LoggedCheckpoint

_FOLDER = re.compile(r"(?:global_step_?|checkpoint-)(\d{1,12})(?![\w-])")
_PATH_SO_FAR = re.compile(r"[^\s'\"\[(=]*$")
_SAVED = re.compile(r"(?i)sav(?:e|ed|ing)\b|global_step_folder|resuming from|load from checkpoint")
_SAVED_AT = re.compile(
    r"(?i)sav(?:ed|ing) checkpoint (?:for|at|from) (?:step|iteration) +(\d{1,12})"
)
_REMOVED = re.compile(r"(?i)\b(?:remov|delet)(?:e|ed|ing)\b")
_MOST = 100_000


class LoggedCheckpoints:
    def __init__(self) -> None:
        self._paths: dict[int, str | None] = {}

    def feed(self, line: str) -> None:
        if "heckpoint" in line and (saved := _SAVED_AT.search(line)):
            self.add(int(saved[1]))
        if "global_step" not in line and "checkpoint-" not in line:
            return
        for folder in _FOLDER.finditer(line[:2000]):
            if _REMOVED.search(line, 0, folder.start()):
                self._paths.pop(int(folder[1]), None)
            elif _SAVED.search(line) and (parent := _PATH_SO_FAR.search(line, 0, folder.start())):
                self.add(int(folder[1]), parent[0] + folder[0])

    def add(self, step: int, path: str | None = None) -> None:
        if len(self._paths) < _MOST and not self._paths.get(step):
            self._paths[step] = path

    def latest(self, until: int) -> LoggedCheckpoint | None:
        """The newest one saved at step `until` or earlier."""
        step = max((step for step in self._paths if step <= until), default=0)
        return LoggedCheckpoint(step, self._paths[step]) if step else None
