"""Configs for showing: without their secrets, and without validation.

A run can therefore be shown on a machine that lacks its data, or by a later release.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from autotune.config import keys
from autotune.config.yaml_files import dump_yaml, read_yaml
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Value
from autotune.store.study_records import Manifest
from trainer.section import Is

_SECRETS = tuple(key for key in keys.fields() if keys.marked(key, Is.SECRET))


def shareable(manifest: Manifest) -> Manifest:
    hidden = (*_SECRETS, "notify=", "outside=")
    command = [word for word in manifest.command if not word.startswith(hidden)]
    return manifest.model_copy(update={"command": command})


def shareable_config(path: Path) -> str:
    """A config file's text; empty where there is no file."""
    tree: dict[str, object] = dict(_read(path))
    removed = []
    for secret in _SECRETS:
        name, _, key = secret.partition(".")
        if isinstance(section := tree.get(name), dict) and section.get(key):
            tree[name] = {other: value for other, value in section.items() if other != key}
            removed.append(secret)
    if removed:
        return f"# Left out: {', '.join(removed)}\n{dump_yaml(_plain(tree))}"
    return path.read_text(encoding="utf-8-sig", errors="replace") if tree else ""


def read_settings(run: RunFolder) -> dict[str, Value]:
    """A run's config, under dotted keys."""
    settings = _flatten(_read(run.config_path), "")
    return {key: value for key, value in settings if not key.startswith(_SECRETS)}


def _read(path: Path) -> Mapping[str, object]:
    return _parsed(path, path.stat().st_mtime_ns) if path.exists() else {}


@lru_cache(maxsize=64)
def _parsed(path: Path, _changed_ns: int) -> Mapping[str, object]:
    # The live view and the mirrors ask at every poll.
    return read_yaml(path)


def _plain(tree: object) -> object:
    return {key: _plain(value) for key, value in tree.items()} if isinstance(tree, dict) else tree


def _flatten(tree: Mapping[str, object], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, bool | int | float | list):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", str(value)
