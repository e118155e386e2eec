"""Where files are kept between runs, and how to tell that something kept is out of date."""

import os
from collections.abc import Sequence
from pathlib import Path

Stamp = tuple[tuple[str, int, int], ...]
UNWRITABLE = "point XDG_CACHE_HOME at a folder that can be written"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")


def stamp(paths: Sequence[Path]) -> Stamp:
    """Changes when one of the files does, or one directly inside a folder."""
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    stats = [(str(file.absolute()), file.stat()) for file in files if file.is_file()]
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
