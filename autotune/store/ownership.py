"""We replace and delete only what we provably wrote.

The proof is a list, `.autotune`, in each folder that we write in. In a run or a study it names the
entries that are ours. In a checkpoint or a model it names each file, with its checksum.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from autotune.store import files
from autotune.store.folder import INPUTS, MIRROR_NAMES, Folder
from autotune.store.lock import locked
from autotune.store.run_records import Record
from trainer.data.folders import follow_umask
from trainer.errors import InputError

LIST = ".autotune"
Writer = Callable[[Path], object]
Ours = dict[str, str | None]
"""Names, each with its checksum where its content is never to change."""


class _Listing(Record):
    ours: Ours


def refuse_taken(folder: Folder, names: Iterable[str] | None = None) -> None:
    """Refuse a folder in which one of our names belongs to someone else."""
    ours = read_list(folder.path)
    held = set(folder.unlisted() if ours is None else ours)
    wanted = [name for name in (folder.names() if names is None else names) if name not in held]
    # A lock is an empty file, so taking it loses nothing. It is made before the list is.
    taken = [name for name in wanted if os.path.lexists(folder.path / name)]
    if taken := [n for n in taken if not (n.endswith(".lock") and _is_empty(folder.path / n))]:
        raise InputError(
            f"{folder.path} holds {', '.join(taken)}, which autotune did not write and would "
            "overwrite; choose another folder"
        )


def claim(folder: Folder, names: Iterable[str] | None = None) -> None:
    """Take `names`, or all of the folder's, before writing under them."""
    names = [*(folder.names() if names is None else names)]
    refuse_taken(folder, names)
    ours = read_list(folder.path)
    try:
        held = dict.fromkeys([*(folder.unlisted() if ours is None else ours), *names])
        if held != ours:
            write_list(folder.path, held)
    except OSError as error:
        raise InputError(f"cannot write in {folder.path}: {error.strerror}") from error


@contextmanager
def owned(folder: Folder, *also: str) -> Iterator[None]:
    """Lock the folder and claim it. Names that stay unused are given back at the end."""
    names = [*folder.names(), *also]
    claim(folder, names)
    with locked(folder.path):
        claim(folder, names)  # the last holder may have given some back meanwhile
        try:
            yield
        finally:
            ours = read_list(folder.path) or {}
            with suppress(OSError):
                used = [name for name in ours if os.path.lexists(folder.path / name)]
                write_list(folder.path, dict.fromkeys(used))


def unlisted_names(folder: Path, log: Path, records: Iterable[str]) -> list[str]:
    """`records`, if the folder is recognisably ours, and the names that any start of ours takes."""
    records = list(records)
    if not records and not _is_empty(folder / ".lock"):
        return []
    mirrored = (*MIRROR_NAMES, "wandb") if (folder / "mirror.log").exists() else ()
    return [*records, *mirrored, ".holder", log.name, *([INPUTS] if records else [])]


def read_list(folder: Path) -> Ours | None:
    """`None` where there is none that can be read, and so no proof."""
    with suppress(InputError, OSError):
        if listing := files.read_record(folder / LIST, _Listing):
            return listing.ours
    return None


def write_list(folder: Path, ours: Ours) -> None:
    files.write_record(folder / LIST, _Listing(ours=ours))


def write_folder(path: Path, write: Writer) -> None:
    """Let `write` fill a folder that appears at `path` whole, and on the disk, or not at all."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        write(draft)
        follow_umask(draft)
        written = [file for file in draft.rglob("*") if file.is_file()]
        for file in written:
            files.sync(file)
        if read_list(draft) is None:  # a copy keeps the original's
            write_list(draft, {str(file.relative_to(draft)): checksum(file) for file in written})
        remove_folder(path)
        _move_in(draft, path) if os.path.lexists(path) else draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path, unlisted: Iterable[str] = ()) -> None:
    """Delete what `write_folder` wrote. Any other file stays, and the folder with it.

    In a folder that was saved before there were lists, the patterns in `unlisted` tell our files.
    """
    if (ours := read_list(path)) is None:
        ours = dict.fromkeys(file.name for each in unlisted for file in path.glob(each)) or None
    if path.is_symlink() or ours is None:
        return
    for name in ours:
        if (path / name).resolve().is_relative_to(path.resolve()):
            path.joinpath(name).unlink(missing_ok=True)
    path.joinpath(LIST).unlink(missing_ok=True)
    inner = {path / parent for name in ours for parent in Path(name).parents}
    for folder in sorted({path, *inner}, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def verified(path: Path, remedy: str = "") -> Path:
    """`path`, a saved folder, unless one of its files is no longer what was written."""
    ours = read_list(path)
    damaged = [LIST] if ours is None and path.joinpath(LIST).exists() else []
    for name, expected in (ours or {}).items():
        if expected and (not path.joinpath(name).is_file() or checksum(path / name) != expected):
            damaged.append(name)
    if damaged:
        problem = f"{path / damaged[0]} is damaged: it is no longer what was saved"
        raise files.Damaged(f"{problem}. Put back a sound copy{remedy}")
    return path


def checksum(file: Path) -> str:
    """XXH3, because it is faster than any disk."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _move_in(draft: Path, path: Path) -> None:
    """Beside someone else's files. The list goes first, so that a crash leaves none unlisted."""
    entries = sorted(draft.iterdir(), key=lambda entry: entry.name != LIST)
    taken = [path / e.name for e in entries[1:] if os.path.lexists(path / e.name)]
    if taken or not path.is_dir():
        raise InputError(f"{[*taken, path][0]} is not autotune's, and is in its way; move it")
    for entry in entries:
        entry.replace(path / entry.name)


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size
