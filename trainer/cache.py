"""Where files are kept between runs, and how to tell that something kept is out of date."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainer.errors import InputError

Stamp = tuple[tuple[str, int, int], ...]
FROM_PYTHON = "from-python"
UNWRITABLE = "point XDG_CACHE_HOME at a folder that can be written"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")


def save_by_content(
    name: str, suffix: str, content: bytes, identity: bytes = b"", mode: int = 0o666
) -> Path:
    """A file for an object from Python. Its name has the digest of `identity`, or of `content`."""
    folder, digest = cache_folder() / FROM_PYTHON, hashlib.sha256(identity or content).hexdigest()
    path, partial = folder / f"{name}_{digest[:16]}{suffix}", folder / f".{os.getpid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            partial.touch(mode)
            partial.write_bytes(content)
            partial.rename(path)
    except OSError as error:
        raise InputError(f"cannot write in {folder} ({error.strerror}); {UNWRITABLE}") from None
    return path


def is_from_python(path: Path) -> bool:
    """Release 0.1.0 called the folder `rewards`."""
    named = re.search(r"_[0-9a-f]{16}\.(py|jsonl)$", path.name)
    return bool(named) and path.parent.name in (FROM_PYTHON, "rewards")


def stamp(paths: Sequence[Path]) -> Stamp:
    """Changes when one of the files does, or one directly inside a folder."""
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    stats = [(str(file.absolute()), file.stat()) for file in files if file.is_file()]
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
