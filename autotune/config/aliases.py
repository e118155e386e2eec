"""Reads `kl_coef`, `target_kl` and verl's keys as ours."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.config import keys
from autotune.config.alias_parts import Parts, join
from autotune.config.alias_table import ALIASES, FUNCTION_KWARGS, NEUTRAL, NOTHING, A, Alias, G, R
from autotune.config.verl_keys import is_verl_key, verl_keys
from autotune.config.yaml_files import parse_yaml
from trainer.algorithms.registry import ALGORITHMS
from trainer.errors import InputError

_BY_SPELLING = {spelling: alias for alias in ALIASES for spelling in alias.spellings}
_REFERENCE = re.compile(r"\$\{(?:(oc\.select|oc\.env):)?\s*([\w.]+)\s*(?:,([^${}]*))?\}")
_MAX_REFERENCES = 20


@dataclass(frozen=True)
class Translation:
    values: dict[str, object] = field(default_factory=dict)
    """Our keys. A key that nobody knows is here too, unchanged, for the loader to refuse."""
    ignored: list[str] = field(default_factory=list)
    """The verl keys that mean nothing here."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each key in `values`, the spelling that the user wrote."""
    cautions: list[str] = field(default_factory=list)
    """A sentence for each ignored key whose value would change learning in verl."""

    def _set(self, key: str, value: object, origin: str) -> None:
        if key in self.values and not _same(self.values[key], value):
            raise InputError(
                f"`{self.origins[key]}` and `{origin}` both set `{_split(key)[0]}`, to "
                f"{self.values[key]!r} and {value!r}; keep one of them"
            )
        self.values[key] = value
        self.origins.setdefault(key, origin)


def translate(flat: Mapping[str, object], below: Mapping[str, object] | None = None) -> Translation:
    """One layer of dotted keys, in our keys and values.

    `below` holds our keys as the user's lower layers set them. It supplies the other half when
    this layer has only one of two verl keys that combine.
    """
    result = Translation()
    parts = Translation()
    for written, value in flat.items():
        spelling = _spelling(written, value)
        if spelling is None:
            result._set(written, value, written)
        elif argument := _function_argument(spelling):
            result._set(argument, value, written)
        elif (alias := _BY_SPELLING.get(spelling)) is None:
            result.ignored.append(written)
            if value is not None and value not in NEUTRAL.get(spelling, (value,)):
                result.cautions.append(_caution(written, value))
        elif (value := _read(alias, written, flat)) is NOTHING:
            result.ignored.append(written)
        elif alias.part:
            parts._set(f"{alias.key}/{alias.part}", value, written)
        else:
            result._set(alias.key, value, written)
    _join(result, parts, below or {})
    return result


def canonical(key: str) -> str:
    """Our name for `key`; `key` itself if it is ours, unknown, or means nothing here."""
    alias = _BY_SPELLING.get(_spelling(key) or "")
    if alias is None:
        return _function_argument(key) or key
    return "epochs" if alias.part == "epochs" else alias.key


def known_keys() -> list[str]:
    """Every accepted spelling other than our own keys, those with a meaning here first."""
    return list(dict.fromkeys([*_BY_SPELLING, *verl_keys()]))


def _spelling(key: str, value: object = None) -> str | None:
    """The full spelling of an alias or a verl key; `None` for our own keys and unknown ones."""
    if keys.is_key(key):
        return None
    if key == f"{G}kl_ctrl" and isinstance(value, int | float):
        return f"{G}kl_ctrl.kl_coef"
    # Tutorials leave `actor_rollout_ref.` off.
    return next((k for k in (key, R + key) if k in _BY_SPELLING or is_verl_key(k)), None)


def _function_argument(key: str) -> str | None:
    for prefix in (FUNCTION_KWARGS, FUNCTION_KWARGS.removeprefix("reward.")):
        if key.startswith(prefix):
            return f"reward.function_kwargs.{key.removeprefix(prefix)}"
    return None


def _read(alias: Alias, written: str, flat: Mapping[str, object]) -> object:
    if written == f"{G}kl_ctrl" and isinstance(flat[written], int | float):
        return flat[written]
    try:
        value = _resolve(written, flat)
        if value == "???" or (value is None and alias.key != "reward.clip"):
            return NOTHING  # verl's two ways to leave a key unset
        return alias.read(value)
    except ValueError as error:
        raise InputError(f"`{written}` cannot be {flat[written]!r} here: {error}") from error


def _resolve(key: str, flat: Mapping[str, object]) -> object:
    """The value of `key`, with Hydra's `${other.key}` filled in from the same layer."""
    value = flat[key]
    for _ in range(_MAX_REFERENCES):
        if not isinstance(value, str) or not (match := _REFERENCE.search(value)):
            return value
        kind, name, default = match.groups()
        source: Mapping[str, object] = os.environ if kind == "oc.env" else flat
        if name in source:
            found = source[name]
        elif default is not None:
            found = parse_yaml(default, f"`{key}`")
        else:
            raise ValueError(f"`{name}` is not set")
        value = found if match[0] == value else value.replace(match[0], str(found), 1)
    raise ValueError("its references go round in a circle")


def _join(result: Translation, parts: Translation, below: Mapping[str, object]) -> None:
    given = {_split(name): value for name, value in parts.values.items()}
    used = set()
    for key, value, source in join(Parts(given, {**below, **_context(result)})):
        if key == "kl.coef" and result.origins.get(key, "").startswith(G):
            # Both of verl's switches are off, so its coefficient has no effect there.
            del result.values[key]
            result.ignored.append(result.origins.pop(key))
        result._set(key, value, parts.origins["/".join(source)])
        used.add(source[0])
    for name, origin in parts.origins.items():
        key, part = _split(name)
        unplaced = key.endswith("warmup_ratio") and part == "steps"
        if unplaced and result.origins.get(key) != origin:
            result.ignored.append(origin)
            result.cautions.append(
                f"`{origin}` is ignored, because the run's length is not set in steps; set `{key}`"
            )
        elif key not in used:
            result.ignored.append(origin)
    _drop_unused(result, "kl.loss_coef", given.get(("kl.placement", "loss")) is False)
    algorithm = ALGORITHMS.get(str(result.values.get("algorithm")))
    _drop_unused(result, "critic.path", algorithm is not None and not algorithm.needs_critic)


def _context(result: Translation) -> dict[str, object]:
    return {"steps": result.values["steps"]} if "steps" in result.values else {}


def _drop_unused(result: Translation, key: str, unused: bool) -> None:
    """A whole verl config holds values for the parts that it switches off."""
    if unused and result.origins.get(key, "").startswith((A, "critic.model.")):
        del result.values[key]
        result.ignored.append(result.origins.pop(key))


def _split(name: str) -> tuple[str, str]:
    key, _, part = name.partition("/")
    return key, part


def _same(first: object, second: object) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return list(first) == list(second)
    return first == second


def _caution(key: str, value: object) -> str:
    return f"`{key}={value}` changes learning in verl, and has no counterpart here"
