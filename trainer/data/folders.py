"""Output folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import InputError


def follow_umask(folder: Path) -> None:
    """safetensors makes each file private. A new folder's mode shows what the umask allows."""
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose content moves to `out` if the block ends well."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} already exists and is not an empty folder; name another, or remove it"
        )
    target = out.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    try:
        yield partial
        follow_umask(partial)
        if target.exists():  # It may be someone's working directory, so it is filled, not replaced.
            for entry in partial.iterdir():
                shutil.move(entry, target)
        else:
            partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
