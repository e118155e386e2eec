"""Reads `kl_coef`, `target_kl` and verl's keys as ours."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from autotune.config import keys
from autotune.config.verl import combined_keys
from autotune.config.verl.key_table import ALIASES, NOTHING, SUBTREES, A, Alias, Combine, G, R
from autotune.config.verl.unsupported import unsupported
from trainer.algorithms.registry import ALGORITHMS
from trainer.errors import InputError

_BY_SPELLING = {name: alias for alias in ALIASES for name in (alias.verl, *alias.also) if name}
_MAX_REFERENCES = 20


@dataclass(frozen=True)
class Translation:
    values: dict[str, object] = field(default_factory=dict)
    """Our keys. A key that nobody knows is here too, unchanged, for the loader to refuse."""
    ignored: list[str] = field(default_factory=list)
    """The verl keys that mean nothing here."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each key in `values`, the spelling that the user wrote."""
    refused: dict[str, str] = field(default_factory=dict)
    """The verl keys that would change learning and cannot be honoured, each with the reason."""

    def put(self, name: str, value: object, origin: str, alias: Alias | None = None) -> None:
        if name in self.values and self.values[name] != value:
            # A whole verl config holds a key's old and new names, and the user changed one.
            if alias and value == alias.stock:
                return
            if not alias or self.values[name] != alias.stock:
                key = alias.key if alias else name
                raise InputError(
                    f"`{self.origins[name]}` and `{origin}` both set `{key}`, "
                    f"to {self.values[name]!r} and {value!r}; keep one of them"
                )
            self.origins[name] = origin
        self.values[name] = value
        self.origins.setdefault(name, origin)

    def drop(self, key: str, prefix: str) -> None:
        """A whole verl config holds values, under `prefix`, for what it switches off."""
        if self.origins.get(key, "").startswith(prefix):
            del self.values[key]
            self.ignored.append(self.origins.pop(key))


def translate(flat: Mapping[str, object], below: Mapping[str, object] | None = None) -> Translation:
    """One layer of dotted keys, in our keys and values.

    `below` holds our keys as the user's lower layers set them. It supplies the other half when
    this layer has only one of two verl keys that combine.
    """
    result = Translation()
    groups: dict[Combine, Translation] = defaultdict(Translation)
    beside = {_spelling(key, flat[key]) or key: _filled_in(key, flat) for key in flat}
    for written, value in flat.items():
        spelling = _spelling(written, value)
        if spelling is None or _own_subtree(spelling):
            result.put(canonical(written), value, written)
            continue
        alias = _BY_SPELLING.get(spelling)
        try:
            if what := unsupported(spelling, _filled_in(written, flat), beside):
                raise ValueError(f"it asks for {what}, which our trainer lacks")
            value = _read(alias, written, flat) if alias else NOTHING
        except ValueError as error:
            result.refused[written] = f"cannot be {flat[written]!r} here: {error}"
            continue
        if alias is None or value is NOTHING:
            result.ignored.append(written)
        elif alias.combined:
            combine, argument = alias.combined
            groups[combine].put(argument, value, written, alias)
        else:
            result.put(alias.key, value, written, alias)
    # The length comes first, since a warm-up is measured against it.
    for combine in sorted(groups, key=lambda combine: combine is not combined_keys.length):
        steps = {"steps": result.values["steps"]} if "steps" in result.values else {}
        _combine(result, combine, groups[combine], {**(below or {}), **steps})
    if groups[combined_keys.kl_placement].values.get("loss") is False:
        result.drop("kl.loss_coef", A)
    algorithm = ALGORITHMS.get(str(result.values.get("algorithm")))
    if algorithm and not algorithm.needs_critic:
        result.drop("critic.path", "critic.model.")
    return result


def canonical(key: str) -> str:
    """Our name for `key`; `key` itself if it is ours, unknown, or means nothing here."""
    alias = _BY_SPELLING.get(_spelling(key) or "")
    if alias is None:
        return _own_subtree(key) or key
    return "epochs" if alias.verl == "trainer.total_epochs" else alias.key


def known_keys() -> list[str]:
    """Every accepted spelling other than our own keys, those with a meaning here first."""
    return list(dict.fromkeys([*_BY_SPELLING, *sorted(n.removesuffix(".*") for n in _names())]))


def is_verl_key(key: str) -> bool:
    """Whether verl has `key`, be it of any meaning here or not."""
    words = key.split(".")
    subtrees = (".".join(words[:end]) + ".*" for end in range(1, len(words) + 1))
    return key in _names() or words[-1] == "_target_" or not _names().isdisjoint(subtrees)


@cache
def _names() -> frozenset[str]:
    text = Path(__file__).with_name("known_keys.txt").read_text(encoding="utf-8")
    sections = re.findall(r"^\[(.*)\]([^[#]*)", text, re.M)
    return frozenset(f"{head}.{n}".lstrip(".") for head, names in sections for n in names.split())


def _spelling(key: str, value: object = None) -> str | None:
    """The full spelling of an alias or a verl key; `None` for our own keys and unknown ones."""
    if keys.is_key(key):
        return None
    if key == f"{G}kl_ctrl" and isinstance(value, int | float):
        return f"{G}kl_ctrl.kl_coef"
    # Tutorials leave `actor_rollout_ref.` off.
    return next((k for k in (key, R + key) if k in _BY_SPELLING or is_verl_key(k)), None)


def _own_subtree(key: str) -> str | None:
    """Our key for an entry of a mapping whose names are the user's."""
    for ours, prefixes in SUBTREES.items():
        if prefix := next(filter(key.startswith, prefixes), None):
            return f"{ours}.{key.removeprefix(prefix)}"
    return None


def _read(alias: Alias, written: str, flat: Mapping[str, object]) -> object:
    value = _interpolated(written, flat)
    if value == "???" or (value is None and alias.key != "reward.clip"):
        return NOTHING  # verl's two ways to leave a key unset
    return alias.read(value)


def _filled_in(key: str, flat: Mapping[str, object]) -> object:
    try:
        return _interpolated(key, flat)
    except ValueError:
        return flat[key]


def _interpolated(key: str, flat: Mapping[str, object]) -> object:
    """The value of `key`, with Hydra's `${other.key}` filled in from the same layer."""
    if "${" not in str(flat[key]) or keys.is_key(key):
        return flat[key]
    from omegaconf import OmegaConf, errors  # slow to import, and few configs need it

    tree, needed = OmegaConf.create(), [key]
    try:
        for name in needed:
            OmegaConf.update(tree, name, flat[name])
            named = re.findall(r"\$\{(?:oc\.select:)?\s*([\w.]+)", str(flat[name]))
            needed += [other for other in named if other in flat]
            if len(needed) > _MAX_REFERENCES:
                raise ValueError(f"its references go round in a circle, or pass {_MAX_REFERENCES}")
        value = OmegaConf.select(tree, key)
        return OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    except errors.OmegaConfBaseException as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _combine(
    result: Translation, combine: Combine, given: Translation, below: Mapping[str, object]
) -> None:
    combined = combine(below, **given.values)
    if "kl.coef" in combined:
        result.drop("kl.coef", G)
    for key, value in combined.items():
        # An error is blamed on the key that gave the value, or else on one that is switched on.
        source = max(given.values, key=lambda n: (given.values[n] == value, bool(given.values[n])))
        result.put(key, value, given.origins[source])
    if not combined:
        result.ignored.extend(given.origins.values())
