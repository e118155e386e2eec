"""Run by a release: writes down its commands, API, config keys and aliases."""

import contextlib
import json
import logging
import sys
from importlib import import_module
from pathlib import Path

import surface

import autotune

TREE = Path(sys.argv[1])
assert Path(autotune.__file__).is_relative_to(TREE)
# The first release kept these elsewhere.
HOMES = (
    ("space.loading", "space.aliases", "space.search_space")
    if (TREE / "autotune/space").is_dir()
    else ("config.loading", "integrations.verl.translation", "config.search_space")
)
loading, aliases, search_space = (import_module(f"autotune.{name}") for name in HOMES)

BASE = {"task": "arithmetic"}
PROBES = [True, False, 2, 16, 0.25, "grpo", "gae", "adaptive", "low_var_kl", "token-mean", "cosine"]
"""Tried on every alias. What the release accepts becomes a case."""


def schema_values(name):
    """Each key of a JSON Schema with its default, and with each of its choices."""
    for key, about in json.loads((TREE / "docs" / name).read_text())["properties"].items():
        if "default" in about:
            yield key, about["default"]
            for option in about.get("anyOf", [about]):
                yield from ((key, choice) for choice in option.get("enum", ()))
                yield from ((key, [choice]) for choice in option.get("items", {}).get("enum", ()))


def effects(pairs):
    """For each setting that the release accepts, the keys that it changes."""
    before = loading.flatten(loading.load_run_config(None, BASE))
    for key, value in pairs:
        with contextlib.suppress(autotune.InputError):
            after = loading.flatten(loading.load_run_config(None, BASE | {key: value}))
            changed = {k: v for k, v in after.items() if v != before.get(k)}
            yield {"set": BASE | {key: value}, "gives": changed}


logging.disable()
spellings = aliases.known_keys()
alias_cases = effects((spelling, value) for spelling in spellings for value in PROBES)
contract = {
    "commands": surface.commands(),
    "api": surface.api(),
    "defaults": loading.flatten(loading.load_run_config(None, BASE)),
    "keys": list(effects(schema_values("run-config.schema.json"))),
    "aliases": [case for case in alias_cases if case["gives"]],
    "verl_keys": list(effects((spelling, None) for spelling in spellings)),
    "search_settings": list(schema_values("search-space.schema.json")),
    "spaces": list(search_space.shipped_spaces()),
}
Path("contract.json").write_text(json.dumps(contract))
