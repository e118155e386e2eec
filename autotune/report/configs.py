"""Configs for showing: without their secrets, and without validation.

A run can therefore be shown on a machine that lacks its data, or by a later release.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from autotune.config import keys
from autotune.config.secret_settings import hide_arguments, hide_settings
from autotune.config.yaml_files import dump_yaml, read_yaml
from autotune.process.redaction import HIDDEN, hide
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Value
from autotune.store.study_records import Manifest
from trainer.section import Is


def shareable(manifest: Manifest) -> Manifest:
    space = hide_settings(manifest.space)
    parameters = {
        key: searched.model_copy(update={"choices": hide(searched.choices, key)})
        for key, searched in manifest.parameters.items()
    }
    return manifest.model_copy(
        update={
            "space": space,
            "parameters": parameters,
            "command": hide_arguments(manifest.command),
        }
    )


def shareable_config(path: Path) -> str:
    """A config file's text; empty where there is no file."""
    flat = read_flat(path)
    if (shown := hide_settings(flat)) != flat:
        return f"# Each {HIDDEN} stands for a secret.\n{dump_yaml(keys.nest(shown))}"
    return path.read_text(encoding="utf-8-sig", errors="replace") if flat else ""


def read_settings(run: RunFolder) -> dict[str, Value]:
    """A run's config, under dotted keys."""
    path = run.config_path
    return dict(_shown(path, path.stat().st_mtime_ns if path.exists() else 0))


@lru_cache(maxsize=64)
def _shown(path: Path, _version: int) -> dict[str, Value]:
    # The live view and the mirrors ask at every poll.
    shown = hide_settings(read_flat(path))
    return {key: value for key, value in shown.items() if not keys.marked(key, Is.SECRET)}


def read_flat(path: Path) -> dict[str, Value]:
    """Under dotted keys, and with its secrets."""
    return dict(_flatten(read_yaml(path), "")) if path.exists() else {}


def _flatten(tree: Mapping[str, object], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, bool | int | float | list):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", str(value)
