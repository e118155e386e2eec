"""Rows and callables in a config become files: first in the cache, then in the folder that uses
them, which so resumes by itself."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.cache import is_from_python
from trainer.data.python_rows import as_sources
from trainer.rewards.callables import as_specs

_DATA = re.compile(r"(base\.|parameters\.)?(data\.(?:train|val|test)(?:_files)?\b.*?)(\.choices)?")


def as_files(given: Any, key: str = "") -> Any:
    """A config, a search space or overrides, with a path in place of each such object."""
    found = _DATA.fullmatch(key)
    swept = found and found[1] == "parameters."
    if found and not swept:
        return as_sources(given, found[2])
    if isinstance(given, Mapping):
        return {name: as_files(one, f"{key}.{name}".lstrip(".")) for name, one in given.items()}
    if found and isinstance(given, list | tuple):
        return [as_sources(choice, found[2]) for choice in given]
    return as_specs(given)


def kept(value: Any, home: Path | None) -> Any:
    """`value`, naming a copy in `home` of each such file. With `None`, only the file's name."""
    if isinstance(value, list | tuple):
        return type(value)(kept(item, home) for item in value)
    file = Path(re.sub(r":\w+$", "", str(value)))
    if not (isinstance(value, str) and is_from_python(file)):
        return value
    if home is None:
        return Path(value).name
    copy = home.absolute() / file.name
    if not copy.exists():
        home.mkdir(exist_ok=True)
        Path(shutil.copy(file, home / ".partial")).replace(copy)
    return value.replace(str(file), str(copy))
