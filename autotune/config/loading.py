"""Stacks layers of settings into a run config, and writes one back out."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from autotune.config import keys, paths
from autotune.config.keys import flatten
from autotune.config.layers import (
    Layer,
    Setting,
    file_layer,
    mapping_layer,
    parse_overrides,
    refuse_problems,
    without_ignored,
)
from autotune.config.presets import PRESETS
from autotune.config.run_config import RunConfig
from autotune.config.secret_settings import hide_settings
from autotune.config.upgrades import FORMER_DEFAULTS, RETIRED
from autotune.config.yaml_files import YamlMapping, dump_yaml
from autotune.process.redaction import HIDDEN
from trainer.algorithms.registry import ALGORITHMS, algorithm_named, in_file
from trainer.errors import InputError
from trainer.knobs import FIRST_TRY_LR
from trainer.section import Is
from trainer.tasks.defaults import DEVICE_DEFAULTS, TASKS

__all__ = ["differences", "dump_config", "flatten", "load_run_config", "with_values"]

ConfigSource = str | Path | Mapping[str, object]
"""A YAML file, or what one would hold."""
Overrides = Sequence[str] | Mapping[str, object]
"""`KEY=VALUE` arguments, or the same as a mapping."""

# In the reward, GRPO's division by the spread would blow a tiny KL term up to unit size wherever a
# group's scores are equal, whatever the coefficient.
_GROUP_DEFAULTS = {"kl.placement": "loss", "rollout.n": 8}

_WORDING = {
    "Input should": "it should",
    "valid tuple": "list",
    "Tuple should": "the list should",
    " after validation": "",
    "Field required": "the list is too short",
}


class ConflictError(InputError):
    """Settings that are each valid, but cannot run together."""


def load_run_config(
    source: ConfigSource | None, overrides: Overrides = (), preset: str | None = None
) -> RunConfig:
    """Defaults, then the task's, the preset's, the file's and the overrides."""
    return resolve(read_layer(source, overrides, preset))


def file_and_overrides(arguments: Sequence[str]) -> tuple[Path | None, Sequence[str]]:
    """A command's `[CONFIG.yaml] [KEY=VALUE]...`."""
    is_file = arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    return (Path(arguments[0]), arguments[1:]) if is_file else (None, arguments)


def read_layer(
    source: ConfigSource | None, overrides: Overrides, preset: str | None, folder: Path = Path()
) -> Layer:
    """The relative paths in a mapping start at `folder`."""
    if isinstance(source, Mapping):
        placed = source if isinstance(source, YamlMapping) else YamlMapping.of(source, "")
        layer = mapping_layer(placed, folder)
    else:
        layer = file_layer(Path(source)) if source else {}
    return overridden(layer, overrides, preset)


def with_values(config: RunConfig, values: Mapping[str, object]) -> RunConfig:
    own = _own_layer(flatten(config))
    layer = stack(own, mapping_layer(values, below=own))
    refuse_problems(layer)
    return _validate(layer)


def dump_config(config: RunConfig, folder: Path, *, shown: bool = False) -> str:
    """The YAML of a file in `folder` that repeats this config. If `shown`, without its secrets."""
    flat = {key: paths.relative(key, value, folder) for key, value in flatten(config).items()}
    return dump_yaml(keys.nest(hide_settings(flat) if shown else flat))


def dry_run_text(config: RunConfig) -> str:
    """Every setting, as YAML without secrets; then, in comments, those that are not the default."""
    defaults = flatten(resolve({}))
    changed = [
        f"#   {key}: {_show(key, paths.relative(key, value, Path()))}".replace("\n", " ")
        for key, value in flatten(config).items()
        if value != defaults.get(key)
    ]
    head = f"# {len(changed)} of these differ from the defaults:"
    return "\n".join([dump_config(config, Path(), shown=True), head, *changed, ""])


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """A line for each change that a resume must refuse. A path counts as the same after a move."""
    return [
        f"{key}: {_show(key, old.get(key))} -> {_show(key, new.get(key))}"
        for key in {**old, **new}
        if not (keys.marked(key, Is.FREE_ON_RESUME) or key in RETIRED)
        and paths.last_part(key, old.get(key)) != paths.last_part(key, new.get(key))
    ]


def overridden(layer: Layer, overrides: Overrides, preset: str | None) -> Layer:
    values = parse_overrides(overrides)
    if preset:
        values["preset"] = preset
    new, old = (
        PRESETS.get(str(name), {}) for name in (values.get("preset"), _text(layer, "preset"))
    )
    # A saved config spells out every key, and another preset beneath it would change nothing.
    if new and new is not old and new.keys() <= layer.keys():
        layer = {key: setting for key, setting in layer.items() if key not in new | old}
    return stack(layer, mapping_layer(values, below=layer))


def stack(*layers: Layer) -> Layer:
    """Later layers win."""
    merged: Layer = {}
    for layer in layers:
        if "steps" in layer:
            merged.pop("epochs", None)  # both set the length, and `epochs` would prevail
        merged |= layer
    return merged


def resolve(layer: Layer, *, former: bool = False) -> RunConfig:
    """Put the task and the preset that `layer` names beneath it, and the defaults beneath those.

    With `former`, they are the defaults that a folder of release 0.1.0 was made with.
    """
    refuse_problems(layer)
    layer = without_ignored(layer)
    task = _named(layer.get("task"), TASKS)
    preset = _named(layer.get("preset"), PRESETS)
    by_device = DEVICE_DEFAULTS.get(_text(layer, "task"), {})
    sized = _own_layer(by_device.get(_text(layer, "model.device"), {}))
    stacked = stack(task, sized, preset, layer)
    stacked = stack(_own_layer(FORMER_DEFAULTS if former else _defaults(stacked)), stacked)
    name = _text(stacked, "algorithm")
    has_groups = (name in ALGORITHMS or in_file(name)) and algorithm_named(name).needs_groups
    defaults = _GROUP_DEFAULTS if has_groups else {}
    # The pace then shares a step's size between two updates, which learn more than one large one.
    if has_groups and _text(stacked, "actor.lr") == "auto" and "actor.mini_batch_size" not in layer:
        defaults = {**defaults, "actor.epochs": 2}
    return _validate(stack(_own_layer(defaults), stacked))


def asks_for_ppo(layer: Layer) -> bool:
    """Whether these settings only make sense with a critic, or leave the choice to verl."""
    verls = any(s.spelling.startswith(("actor_rollout_ref.", "algorithm.")) for s in layer.values())
    critics = any(key.startswith(("critic.", "advantage.lam", "advantage.gamma")) for key in layer)
    no_groups = _text(layer, "rollout.n") == "1" or _text(layer, "rollout.engine") == "replay"
    return verls or critics or no_groups


def _defaults(layer: Layer) -> dict[str, object]:
    """Those that depend on other settings."""
    if (
        "command" in layer and layer["command"].value
    ):  # Another trainer can neither pace nor choose.
        return {"actor.lr": FIRST_TRY_LR, "rollout.engine": "native"}
    paced = _text(layer, "watchdog.mode") in ("", "auto")
    paced &= _text(layer, "watchdog.guard.form") not in ("off", "False")
    algorithm = "ppo" if asks_for_ppo(layer) else "grpo"
    return {"algorithm": algorithm, "actor.lr": "auto" if paced else FIRST_TRY_LR}


def _text(layer: Layer, key: str) -> str:
    return str(layer[key].value) if key in layer else ""


def _named(setting: Setting | None, table: Mapping[str, Mapping[str, object]]) -> Layer:
    if setting is None or setting.value is None:
        return {}
    if not isinstance(setting.value, str) or setting.value not in table:
        raise setting.error(
            f"is {_show(setting.spelling, setting.value)}; choose one of {', '.join(table)}"
        )
    return _own_layer(table[setting.value], f"{setting.spelling} {setting.value}")


def _own_layer(values: Mapping[str, object], place: str = "") -> Layer:
    return {key: Setting(value, key, place) for key, value in values.items()}


def _validate(layer: Layer) -> RunConfig:
    values = {key: _coerced(key, setting) for key, setting in layer.items() if keys.is_key(key)}
    try:
        return RunConfig.model_validate(keys.nest(values))
    except ValidationError as error:
        raise explain(error, layer) from None


def explain(error: ValidationError, layer: Layer) -> InputError:
    """The first problem that pydantic found, in the words and at the place that the user wrote."""
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ")
    where = ".".join(map(str, first["loc"]))
    key = next((key for key in layer if f"{where}.".startswith(f"{key}.")), None)
    if key is None:
        return ConflictError(problem)
    if key == "actor.lr" and first["type"] in ("float_parsing", "float_type"):
        problem = "it should be a number, or `auto`"
    for theirs, ours in _WORDING.items():
        problem = problem.replace(theirs, ours)
    return layer[key].error(f"is {_show(key, layer[key].value)}: {problem}")


def _coerced(key: str, setting: Setting) -> object:
    value, types = setting.value, keys.types_of(key)
    if value == "???":
        raise setting.error("is `???`, which stands for a value that you have to fill in")
    if HIDDEN in str(value):
        raise setting.error(f"holds {HIDDEN}, where a secret was left out; put the real one back")
    if key == "watchdog.mode" and value is False:
        return "off"  # what a YAML 1.1 tool makes of an unquoted `off`
    if key in ("tracking", "ignore_keys") and not isinstance(value, list | tuple):
        return [] if value is None else [value]
    if isinstance(value, bool) and types and bool not in types:
        raise setting.error(f"is {_show(key, value)}, but it is not a switch")
    return value


def _show(key: str, value: object) -> str:
    value = hide_settings({key: value})[key]
    plain = value is None or type(value) in (bool, int, float, str, list)
    text = dump_yaml([value]).strip()[1:-1] if plain else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
