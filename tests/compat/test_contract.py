"""A program that was written against a release keeps working."""

from autotune.config.loading import flatten, load_run_config
from autotune.config.search_space import load_search_space
from autotune.config.shipped import shipped_spaces
from autotune.config.upgrades import RETIRED
from tests.compat import surface
from tests.compat.releases import ROOT
from tests.search.support import write_space
from trainer.errors import InputError

CHANGED_DEFAULTS = {"algorithm", "actor.lr", "rollout.engine", "watchdog.guard.target_kl"}
"""With `RETIRED`, what was broken on purpose."""


def broken(cases):
    """The settings that are refused today, or have another effect."""
    assert cases
    found = []
    for case in (case for case in cases if RETIRED.isdisjoint(case["set"])):
        free = RETIRED | CHANGED_DEFAULTS - case["set"].keys()
        if case["set"]["task"] is None:  # These two follow the default algorithm.
            free |= {"rollout.n", "kl.placement"}
        gives = {key: value for key, value in case["gives"].items() if key not in free}
        try:
            today = flatten(load_run_config(None, case["set"]))
        except InputError as error:
            found.append(f"{case['set']}: {error}")
        else:
            if (effect := {key: today.get(key) for key in gives}) != gives:
                found.append(f"{case['set']}: {effect}, and not {gives}")
    return found


def test_commands_and_flags(release):
    today = surface.commands()
    for command, parameters in release.contract["commands"].items():
        for name, then in parameters.items():
            now, where = today[command][name], f"{command} {name}"
            assert now["switch"] == then["switch"], where
            assert then["required"] or now["default"] == then["default"], where
            assert not now["choices"] or set(then["choices"]) <= set(now["choices"]), where
        required = [name for name, now in today[command].items() if now["required"]]
        assert all(parameters.get(name, {}).get("required") for name in required), command


def test_the_python_api(release):
    today = surface.api()
    for name, then in release.contract["api"].items():
        now = {parameter: rest for parameter, *rest in today[name]}
        for place, (parameter, kind, default) in enumerate(then):
            assert default is None or now[parameter][1] == default, f"{name}({parameter})"
            if kind == "POSITIONAL_OR_KEYWORD":
                assert today[name][place][:2] == [parameter, kind], name
        needed = {p for p, (kind, default) in now.items() if not default and "VAR" not in kind}
        assert needed <= {parameter for parameter, _, default in then if not default}, name
        assert {parameter for parameter, *_ in then} <= now.keys(), name


def test_config_keys_keep_their_defaults_and_choices(release):
    defaults = {"set": {"task": "arithmetic"}, "gives": release.contract["defaults"]}
    assert broken([defaults, *release.contract["keys"]]) == []


def test_aliases_mean_what_they_did(release):
    assert broken(release.contract["aliases"] + release.contract["verl_keys"]) == []


def test_search_settings_and_shipped_spaces(release, tmp_path):
    for key, value in release.contract["search_settings"]:
        found = load_search_space(write_space(tmp_path), {key: value}).settings.model_dump(
            mode="json"
        )
        for part in key.split("."):
            found = found[part]
        assert found == value, key
    assert set(release.contract["spaces"]) <= shipped_spaces().keys()
    for name in release.contract["spaces"]:
        assert load_search_space(release.tree / "search_spaces" / f"{name}.yaml").parameters


def test_each_deliberate_break_has_its_upgrade_step():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for key in RETIRED | CHANGED_DEFAULTS:
        assert f"`{key}`" in changelog or f"`{key.rpartition('.')[2]}`" in changelog, key
