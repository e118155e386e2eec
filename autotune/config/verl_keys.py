"""Which keys verl has, whether or not they mean anything here."""

from functools import cache
from pathlib import Path


@cache
def _names() -> frozenset[str]:
    names: set[str] = set()
    section = ""
    for line in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif not line.startswith("#"):
            names.update(f"{section}.{name}".lstrip(".") for name in line.split())
    return frozenset(names)


def verl_keys() -> list[str]:
    return sorted(name.removesuffix(".*") for name in _names())


def is_verl_key(key: str) -> bool:
    parts = key.split(".")
    subtrees = (".".join(parts[:end]) + ".*" for end in range(1, len(parts) + 1))
    return key in _names() or parts[-1] == "_target_" or not _names().isdisjoint(subtrees)
