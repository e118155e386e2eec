"""A search-space file: a base config, the parameters to sweep and how to search them."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from autotune.config import keys, paths
from autotune.config.from_python import kept
from autotune.config.layers import Layer, Setting, leaves, parse_overrides
from autotune.config.loading import (
    ConfigSource,
    ConflictError,
    Overrides,
    asks_for_ppo,
    explain,
    read_layer,
    resolve,
    stack,
)
from autotune.config.parameters import read_parameters, twins
from autotune.config.presets import PRESETS
from autotune.config.run_config import RunConfig
from autotune.config.search_settings import SearchSettings
from autotune.config.suggestions import suggest
from autotune.config.yaml_files import YamlMapping, read_yaml
from autotune.store.ranges import Range
from autotune.store.run_records import Value
from trainer.errors import InputError
from trainer.tasks.defaults import TASKS

_MAX_CORNERS = 256


@dataclass(frozen=True)
class SearchSpace:
    path: Path
    parameters: dict[str, Range]
    settings: SearchSettings
    _base_layer: Layer
    _written: dict[str, Setting]
    """Where each parameter was written, for messages."""
    former: bool = False
    """Whether it keeps to the defaults of release 0.1.0, under which its study was begun."""

    def sets(self, key: str) -> bool:
        """Whether the base, or its task, gives this key a value."""
        return key in self._base_layer or key in TASKS.get(self.base.task or "", {})

    def kept_in(self, home: Path) -> "SearchSpace":
        """The same, with what came from Python copied to `home`."""
        base = {key: replace(s, value=kept(s.value, home)) for key, s in self._base_layer.items()}
        listed = {key: p.choices for key, p in self.parameters.items() if p.choices}
        choices = {key: Range(choices=kept(values, home)) for key, values in listed.items()}
        return replace(self, parameters=self.parameters | choices, _base_layer=base)

    def config_for(self, params: Mapping[str, Value]) -> RunConfig:
        """Raises `InputError` for a combination that cannot run."""
        return self._resolve(stack(self._base_layer, self._layer(params)))

    @cached_property
    def base(self) -> RunConfig:
        """The config with nothing sampled, or the first corner if it only runs with something."""
        try:
            return self._resolve(self._base_layer)
        except ConflictError:
            return self.corners[0]

    @cached_property
    def corners(self) -> list[RunConfig]:
        """Configs that can run, from the ends of the ranges: all of them, or a fixed sample."""
        configs, conflict = [], None
        for params in self._corner_params():
            try:
                configs.append(self.config_for(params))
            except ConflictError as error:
                conflict = error
        if not configs:
            raise InputError(f"{self.path}: no combination in this space can run: {conflict}")
        return configs

    def choices_that_cannot_run(self) -> list[str]:
        """Each one that conflicts with every corner of the other parameters, and why."""
        found = []
        for key, parameter in self.parameters.items():
            for value in parameter.choices or ():
                for params in self._corner_params():
                    try:
                        self.config_for({**params, key: value})
                        break
                    except ConflictError as error:
                        why = f"{key}={value}, since {error}"
                else:
                    found.append(why)
        return found

    def baselines(self) -> dict[str, RunConfig]:
        """What the winner has to beat: the base as it stands, then the presets."""
        layers = {}
        if self.settings.baselines or self.parameters.keys() & self._base_layer.keys():
            layers["yours"] = self._base_layer
        for preset in self.settings.baselines:
            # A preset stays below the file, except on swept keys, or it would repeat `yours`.
            swept = self.parameters.keys() & PRESETS[preset].keys()
            rest = {key: value for key, value in self._base_layer.items() if key not in swept}
            layers[preset] = rest | {"preset": Setting(preset, "preset")}
        configs: dict[str, RunConfig] = {}
        for name, layer in layers.items():
            try:
                config = self._resolve(layer)
            except ConflictError:
                flat = keys.flatten(self.base)
                config = self._resolve(layer | self._layer({k: flat[k] for k in self.parameters}))
            if config not in configs.values():
                configs[name] = config
        return configs

    def describe(self) -> dict[str, object]:
        """The base and the ranges under dotted keys, as JSON values, to tell what has changed."""
        described: dict[str, object] = {
            key: paths.last_part(key, value) for key, value in keys.flatten(self.base).items()
        }
        for key, parameter in self.parameters.items():
            described[f"parameters.{key}"] = (
                [paths.last_part(key, value) for value in parameter.choices]
                if parameter.choices
                else parameter.model_dump(exclude={"choices"})
            )
        return described

    def _resolve(self, layer: Layer) -> RunConfig:
        return resolve(stack(self._algorithm, layer), former=self.former)

    @cached_property
    def _algorithm(self) -> Layer:
        """If one trial would be PPO by default, so are all."""
        swept = map(self._layer, self._corner_params())
        return {"algorithm": Setting("ppo", "algorithm")} if any(map(asks_for_ppo, swept)) else {}

    def _layer(self, params: Mapping[str, Value]) -> Layer:
        return {
            target: replace(self._written[key], value=value)
            for key, value in params.items()
            for target in (key, *twins(self._written[key].spelling, value))
        }

    def _corner_params(self) -> Iterator[dict[str, Value]]:
        extremes = [parameter.extremes for parameter in self.parameters.values()]
        if math.prod(map(len, extremes)) <= _MAX_CORNERS:
            combinations = list(itertools.product(*extremes))
        else:
            # Every value appears at least once, so that a bad one is caught before the sweep.
            count, draw = max(_MAX_CORNERS, *map(len, extremes)), random.Random(0)
            columns = [draw.sample(list(values * count)[:count], count) for values in extremes]
            combinations = list(zip(*columns, strict=True))
        return (dict(zip(self.parameters, values, strict=True)) for values in combinations)


def load_search_space(
    source: ConfigSource, overrides: Overrides = (), preset: str | None = None
) -> SearchSpace:
    """`overrides` change the base config, or a search setting such as `sampler`."""
    if isinstance(source, Mapping):
        path, document = Path("space"), YamlMapping.of(source, "space")
    else:
        path, document = Path(source), read_yaml(Path(source))
    swept = document.get("parameters")
    if not isinstance(swept, YamlMapping) or not swept:
        misspelt = next((key for key in document if suggest(key, ["parameters"])), None)
        if misspelt not in (None, "parameters"):
            raise _unknown(Setting(None, str(misspelt), document.places[str(misspelt)]))
        raise InputError(
            f"{path} has nothing to sweep: it needs `parameters`, with a range or a list for each "
            "key (`autotune init` writes an example, and `autotune train` runs a single config)"
        )
    given = parse_overrides(overrides)
    named = (key for key in given if key.split(".")[0] in SearchSettings.model_fields)
    for_search = {key: given[key] for key in named if not keys.is_key(key)}
    for_base = {key.removeprefix("base."): given[key] for key in given if key not in for_search}
    settings = _settings(document, for_search, path.parent)
    parameters, written = read_parameters(swept, path.parent)
    base = read_layer(_base(document, path.parent), for_base, preset, path.parent)
    space = SearchSpace(path, parameters, settings, base, written)
    _ = space.corners, space.base  # a bad value is reported now, not in the middle of a sweep
    return space


def _base(document: YamlMapping, folder: Path) -> ConfigSource | None:
    base = document.get("base")
    if dotted := next((key for key in document if key.startswith(("base.", "parameters."))), None):
        raise InputError(f"{document.places[dotted]}: write `{dotted}` indented under its heading")
    if isinstance(base, str):
        beside = folder / Path(base).expanduser()
        return beside if beside.exists() or not Path(base).exists() else Path(base)
    if base is None or isinstance(base, YamlMapping):
        return base
    raise InputError(f"{document.places['base']}: `base` must be a run config, or the path of one")


def _settings(
    document: YamlMapping, overrides: Mapping[str, object], folder: Path
) -> SearchSettings:
    written = {
        setting.spelling: replace(
            setting, value=paths.absolute(setting.spelling, setting.value, start)
        )
        for values, start in ((document, folder), (overrides, Path()))
        for setting in leaves(values)
        if setting.spelling.split(".")[0] not in ("base", "parameters")
    }
    if strange := next((key for key in written if key not in keys.fields(SearchSettings)), None):
        raise _unknown(written[strange])
    values = keys.nest({key: setting.value for key, setting in written.items()})
    try:
        return SearchSettings.model_validate(values)
    except ValidationError as error:
        raise explain(error, written) from None


def _unknown(setting: Setting) -> InputError:
    if keys.is_key(setting.spelling) or keys.is_section(setting.spelling):
        return setting.error("is a run setting, so it belongs under `base` or `parameters`")
    known = ["base", "parameters", *keys.fields(SearchSettings)]
    return setting.error(f"is unknown{suggest(setting.spelling, known)}")
