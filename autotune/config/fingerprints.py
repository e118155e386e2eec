"""Tells whether a run's data, models and code are still the ones that it began with."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import xxhash

from autotune.config.keys import flatten, marked
from autotune.config.loading import differences, load_run_config, with_values
from autotune.config.run_config import RunConfig
from autotune.store.folder import Folder
from autotune.store.ownership import checksum
from autotune.store.run_records import Fingerprint, Inputs
from trainer.cache import is_from_python
from trainer.errors import InputError
from trainer.section import Is

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_BESIDE_WEIGHTS = (
    *("config.json", "generation_config.json", "adapter_config.json", "tokenizer*", "vocab.*"),
    *("merges.txt", "*.model", "chat_template.*", "special_tokens_map.json", "added_tokens.json"),
)
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16
"""Training changes whole matrices, so these blocks of a large weights file stand for all of it."""
_COMMAND_FILES = "the files in `command`"
_COMMAND_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".parquet")
"""An argument of another kind may well be a file that the trainer writes."""


@dataclass
class InputChanges:
    """A folder's inputs as recorded, and as they are now."""

    folder: Path
    then: Inputs
    now: dict[str, Fingerprint]
    unrecorded: Sequence[str] = ()
    """Changes that were found in another way."""

    @classmethod
    def since(
        cls, folder: Path, configs: Sequence[RunConfig], used: Iterable[Path]
    ) -> "InputChanges":
        """Release 0.1.0 recorded none, so the files that the configs in `used` name stand in."""
        then = Folder(folder).read_inputs()
        if then is None:
            then = Inputs(fingerprints={})
            with suppress(InputError):
                then = Inputs(fingerprints=fingerprints([*map(load_run_config, used)]))
        return cls(folder, then, fingerprints(configs))

    @property
    def lines(self) -> list[str]:
        found = [
            f"{key}: {then} -> {now or 'no such file here'}"
            for key, then in self.then.fingerprints.items()
            if (now := self.now.get(key)) is None or now.digest != then.digest
        ]
        return found or list(self.unrecorded)

    def settings(self, old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
        """The other differences. A path whose content is known may be anywhere."""
        by_content = self.then.fingerprints.keys() & self.now.keys()
        return differences(old, {**new, **{key: old.get(key) for key in by_content}})

    def refuse(self, accept: str | None, other: str) -> None:
        if self.lines and not accept:
            raise InputError(
                "\n  ".join(
                    [f"{self.folder} was made with other data, model or code.", *self.lines]
                )
                + f"\nPut the old ones back, or choose another {other}. To go on here, add "
                "accept_changes=same_scores if the change cannot affect a score, such as a "
                "comment, or else accept_changes=new_scores."
            )

    def record(self, accept: str | None = None, when: str = "") -> str | None:
        """Make today's inputs the folder's. Returns the sentence for a change that was accepted."""
        said = None
        if accept and self.lines:
            effect = "were declared to stand" if accept == "same_scores" else "are set aside"
            said = f"{when}, the inputs changed ({'; '.join(self.lines)}). Earlier scores {effect}."
        inputs = Inputs(
            fingerprints=self.now, accepted=[*self.then.accepted, *filter(None, [said])]
        )
        if inputs != Folder(self.folder).read_inputs():
            Folder(self.folder).write_inputs(inputs)
        return said


def without_acceptance(config: RunConfig) -> RunConfig:
    """Saved with the config, it would let every later change through as well."""
    return with_values(config, {"accept_changes": None}) if config.accept_changes else config


def fingerprints(configs: Sequence[RunConfig]) -> dict[str, Fingerprint]:
    """For each key that names files on this machine. A name on the hub is only a setting."""
    values: dict[str, dict[str, None]] = {}
    for config in configs:
        for key, value in flatten(config).items():
            if value and marked(key, Is.PATH) and key != "outside.cwd":
                listed = value if isinstance(value, list) else [value]
                values.setdefault(key, {}).update(dict.fromkeys(map(str, listed)))
        words = (word.rpartition("=")[2] for word in config.command or ())
        paths = (Path(config.outside.cwd or "", os.path.expanduser(word)) for word in words)
        named = (str(path) for path in paths if path.suffix in _COMMAND_SUFFIXES)
        values.setdefault(_COMMAND_FILES, {}).update(dict.fromkeys(filter(os.path.isfile, named)))
    found = {key: _fingerprint(key, list(names)) for key, names in values.items()}
    return {key: fingerprint for key, fingerprint in found.items() if fingerprint.bytes}


def _fingerprint(key: str, values: list[str]) -> Fingerprint:
    digest, size = xxhash.xxh3_128(), 0
    for value in values:
        paths, rest = _files(key, value)
        digest.update(rest.encode())
        for path in paths:
            stat = path.stat()
            digest.update(_digest(path, stat.st_size, stat.st_ctime_ns).encode())
            size += stat.st_size
    name = ", ".join("/".join(Path(value).parts[-2:]) for value in values)
    return Fingerprint(digest=digest.hexdigest(), name=name, bytes=size)


def _files(key: str, value: str) -> tuple[list[Path], str]:
    """The files behind a value, and whatever else in it counts."""
    from trainer.data.sources import files_of
    from trainer.rewards.imports import with_imports

    file, _, function = value.rpartition(":")
    if file.endswith(".py"):
        return list(with_imports(Path(file).absolute())), function
    path, found = Path(value), list[Path]()
    if path.is_file():
        found = [path]
    elif key.startswith("data."):
        with suppress(InputError):
            found = [file for files in (files_of(value, key) or {}).values() for file in files]
    elif path.is_dir():
        found = sorted({file for each in _WEIGHTS + _BESIDE_WEIGHTS for file in path.glob(each)})
    return list(filter(Path.is_file, found)), "" if found else value


@lru_cache(maxsize=1024)
def _digest(path: Path, size: int, _changed_ns: int) -> str:
    if path.suffix == ".py" and is_from_python(path):
        return path.name  # One callable pickles to other bytes in each process.
    if size <= _SAMPLES * _SAMPLE_BYTES or not any(map(path.match, _WEIGHTS)):
        return checksum(path)
    digest = xxhash.xxh3_128(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
