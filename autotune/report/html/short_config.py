"""The part of a config that was set or tuned, which repeats the run as the whole file does."""

import json
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.config import keys, paths
from autotune.config.layers import parse_overrides
from autotune.config.loading import load_run_config
from autotune.config.secret_settings import hide_settings
from autotune.config.yaml_files import dump_yaml
from autotune.report.configs import read_flat, shareable_config
from autotune.store.run_records import Value
from trainer.algorithms.registry import ALGORITHMS
from trainer.errors import InputError

_CHOOSE_DEFAULTS = ("task", "preset", "algorithm", "model.device")


@dataclass(frozen=True)
class ShortConfig:
    name: str
    yaml: str
    overrides: str
    whole: str


def short_config(path: Path, tuned: Collection[str]) -> ShortConfig | None:
    """Its paths start where those in the page's commands do."""
    if not (flat := read_flat(path)):
        return None
    folder = path.parent.absolute()
    start = Path.cwd() if folder.is_relative_to(Path.cwd()) else folder.parent
    defaults = _defaults(flat)
    kept = {
        key: paths.relative(key, paths.absolute(key, value, folder), start)
        for key, value in flat.items()
        if key in tuned or key not in defaults or value != defaults[key]
    }
    shown = hide_settings(kept)
    overrides = shlex.join(_override(key, value) for key, value in shown.items())
    return ShortConfig(path.name, dump_yaml(keys.nest(shown)), overrides, shareable_config(path))


def _defaults(flat: Mapping[str, Value]) -> dict[str, Value]:
    """Empty where they cannot be told, as for a later release's task: then every key is kept."""
    if flat.get("algorithm", "ppo") in tuple(ALGORITHMS):
        with suppress(InputError):
            chosen = {
                key: flat[key] for key in _CHOOSE_DEFAULTS if flat.get(key) not in (None, "auto")
            }
            implied = keys.flatten(load_run_config(None, chosen))
            return {key: value for key, value in implied.items() if key not in chosen}
    return {}


def _override(key: str, value: object) -> str:
    with suppress(InputError):
        if parse_overrides([f"{key}={value}"]) == {key: value} and isinstance(value, str):
            return f"{key}={value}"
    return f"{key}={json.dumps(value, separators=(',', ':'), ensure_ascii=False)}"
