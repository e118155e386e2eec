"""Run by a release: writes down its commands, API, config keys, aliases and rule names."""

import ast
import contextlib
import json
import logging
import re
import sys
from pathlib import Path

import surface

import autotune

TREE = Path(sys.argv[1])
assert Path(autotune.__file__).is_relative_to(TREE)
# The first release kept these in another package.
PACKAGE = "autotune.space" if (TREE / "autotune/space").is_dir() else "autotune.config"
loading, aliases, search_space = (
    __import__(f"{PACKAGE}.{name}", fromlist=["_"])
    for name in ("loading", "aliases", "search_space")
)

BASE = {"task": "arithmetic"}
PROBES = [True, False, 2, 16, 0.25, "grpo", "gae", "adaptive", "low_var_kl", "token-mean", "cosine"]
"""Tried on every alias. What the release accepts becomes a case."""
NAMES_A_RULE = {"Verdict", "Notice", "verdict", "plain_note", "note", "record"}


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


def rule_names():
    for page in (TREE / "docs").glob("*.md"):
        for table in re.findall(r"^\| Rule \|.*\n((?:\|.*\n)+)", page.read_text(), re.M):
            for row in table.splitlines():
                yield from re.findall(r"`(\w+)`", row.split("|")[1])
    for path in [*TREE.glob("autotune/**/*.py"), *TREE.glob("trainer/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            is_call = isinstance(node, ast.Call) and node.args
            named = is_call and ast.unparse(node.func).rpartition(".")[2] in NAMES_A_RULE
            if named and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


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
    "rules": sorted(set(rule_names())),
}
Path("contract.json").write_text(json.dumps(contract))
