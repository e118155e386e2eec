"""Configs for showing: without their secrets, and without validation.

A run can therefore be shown on a machine that lacks its data, or by a later release.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Value
from autotune.store.study_records import Manifest

# Reports and trackers are shared, and these settings tend to hold tokens.
_SECRETS = ("notify.webhook", "notify.command", "outside.env")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def shareable(manifest: Manifest) -> Manifest:
    hidden = (*_SECRETS, "notify=", "outside=")
    command = [word for word in manifest.command if not word.startswith(hidden)]
    return manifest.model_copy(update={"command": command})


def shareable_config(path: Path) -> str:
    """A config file's text; empty where there is no file to read."""
    text, tree = _read(path)
    removed = []
    for secret in _SECRETS:
        name, _, key = secret.partition(".")
        if isinstance(section := tree.get(name), dict) and section.get(key):
            del section[key]
            removed.append(secret)
    if not removed:
        return text
    return f"# Left out: {', '.join(removed)}\n{yaml.safe_dump(tree, sort_keys=False)}"


def read_settings(run: RunFolder) -> dict[str, Value]:
    """A run's config, under dotted keys."""
    settings = _flatten(_read(run.config_path)[1], "")
    return {key: value for key, value in settings if not key.startswith(_SECRETS)}


def _read(path: Path) -> tuple[str, dict[object, object]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        tree = yaml.load(text, _Loader)
    except (FileNotFoundError, yaml.YAMLError):
        return "", {}
    return text, tree if isinstance(tree, dict) else {}


def _flatten(tree: Mapping[object, object], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, bool | int | float | list):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", str(value)
