"""Fills in the `{name}`s of a command. Each argument stays one argument, whatever goes into it."""

import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.config import keys
from autotune.config.run_config import RunConfig
from autotune.config.suggestions import suggest
from autotune.config.verl import translation
from autotune.config.verl.key_table import ALIASES, NOTHING
from autotune.outside.trl.export import to_trl
from autotune.outside.verl.export import hydra_value, overrides, to_verl
from trainer.errors import InputError

# `${name}` is Hydra's or a shell's, and `{{name}}` is a literal `{name}`.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")
_HOME = re.compile(r"""(?<![^='"])~(?=/)""")
"""Where a path begins, also in a list of quoted ones. No shell runs that would spell it out."""
_VALUES = "outside.values."
_VERL = {alias.verl: alias for alias in ALIASES if alias.verl}
_LISTS: dict[str, Callable[["Filler"], list[str]]] = {
    "verl_overrides": lambda given: overrides(to_verl(given.config).settings),
    "trl_arguments": lambda given: _trl_arguments(given.config, given.length),
    "values": lambda given: [
        f"{name}={hydra_value(value)}" for name, value in given.config.outside.values.items()
    ],
}
"""Placeholders that stand alone, and become several arguments."""


@dataclass(frozen=True)
class Filler:
    config: RunConfig
    run_dir: Path = Path()
    checkpoint_dir: Path = Path()
    checkpoint: Path | None = None
    length: int | None = None
    """The step to end at, as the trainer counts."""

    def arguments(self, template: Sequence[str]) -> list[str]:
        filled: list[str] = []
        for argument in template:
            name = argument[1:-1] if argument[:1] + argument[-1:] == "{}" else None
            if name == "command" and "{command}" not in (self.config.command or ()):
                filled += self.arguments(self.config.command or ())
            elif name in _LISTS:
                filled += map(_at_home, _LISTS[name](self))
            else:
                filled.append(self.text(argument))
        return filled

    def environment(self) -> dict[str, str]:
        return {name: self.text(value) for name, value in self.config.outside.env.items()}

    def text(self, template: str) -> str:
        return _at_home(_PLACEHOLDER.sub(lambda m: m[1] or _plain(self._value(m[2])), template))

    @cached_property
    def _names(self) -> dict[str, object]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        places = {
            "python": sys.executable,
            "run_dir": self.run_dir.absolute(),
            "checkpoint_dir": self.checkpoint_dir.absolute(),
            "gpus": len(re.findall(r"[^,\s]+", visible)) if visible else self.config.workers,
        }
        if self.checkpoint:
            places["checkpoint"] = self.checkpoint.absolute()
        settings = {k: value for k, value in keys.flatten(self.config).items() if k != "command"}
        return {**settings, **places, **self.config.outside.values}

    @cached_property
    def _port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])

    def _value(self, name: str) -> object:
        if name in self._names:
            return self._names[name]
        if name == "port":
            return self._port
        if name in _VERL and (value := _VERL[name].verl_value(self.config)) is not NOTHING:
            return value
        if (key := translation.canonical(name)) in self._names:
            return self._names[key]
        if name in _LISTS or name == "command":
            problem = "must be a whole argument" + " of `resume_command`" * (name == "command")
        elif name == "checkpoint":
            problem = "is only known to `outside.resume_command`"
        else:
            known = [*self._names, *_LISTS, "port"]
            problem = (
                f"is not a placeholder{suggest(name, known) or '.'} Your own go under "
                f"`outside.values`, and `{{{{{name}}}}}` gives literal braces."
            )
        raise InputError(f"`{{{name}}}` in the command {problem}")


def check_command(config: RunConfig) -> None:
    """Refuse a command that cannot start, or that is never given a value meant for it."""
    outside = config.outside
    if outside.cwd and not Path(outside.cwd).is_dir():
        raise InputError(f"`outside.cwd` is not a folder: {outside.cwd}")
    _check_program(Filler(config), config.command or ())
    if outside.resume_command:
        _check_program(Filler(config, checkpoint=Path()), outside.resume_command)
        used = _used(config, outside.resume_command)
        if "checkpoint" not in used:
            raise InputError("`outside.resume_command` must pass on `{checkpoint}`")
        if not {"checkpoint_dir", "run_dir"} & _used(config, config.command or ()):
            raise InputError(
                "with `outside.resume_command`, `command` must have the trainer save its "
                "checkpoints in `{checkpoint_dir}`, where they are looked for"
            )
    for name in outside.values:
        if not reaches(config, config.command or (), _VALUES + name):
            raise InputError(f"`{_VALUES}{name}` is never passed on: add `{{{name}}}` to `command`")


def reaches(config: RunConfig, template: Sequence[str], key: str) -> bool:
    """Whether the trainer that `template` starts is told the value of `key`."""
    used = _used(config, template)
    if key.startswith(_VALUES):
        return bool({key, key.removeprefix(_VALUES), "values"} & used)
    named = {translation.canonical(name) for name in used}
    if "kl.loss_coef" in named - used and config.kl.loss_coef is None:
        named.add("kl.coef")  # verl's `kl_loss_coef` then takes its value
    return key in named or bool({"verl_overrides", "trl_arguments"} & used)


def updates_per_step(config: RunConfig) -> int:
    """Given our settings, TRL takes a step of its own for each mini-batch of each of our epochs."""
    if "trl_arguments" not in _used(config, config.command or ()):
        return 1
    updates = to_trl(config).settings.get("max_steps")
    return updates // config.steps if isinstance(updates, int) else 1


def _trl_arguments(config: RunConfig, length: int | None) -> list[str]:
    settings = to_trl(config).settings
    if length and "max_steps" in settings:
        settings["max_steps"] = length
    return [part for name, value in settings.items() for part in (f"--{name}", _plain(value))]


def _at_home(text: str) -> str:
    return _HOME.sub(lambda _: str(Path.home()), text)


def _used(config: RunConfig, template: Sequence[str]) -> set[str]:
    texts = [*template, *config.outside.env.values()]
    if "{command}" in template:
        texts += config.command or ()
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}


def _check_program(filler: Filler, template: Sequence[str]) -> None:
    arguments, environment = filler.arguments(template), filler.environment()
    if any("\0" in text for text in (*arguments, *environment, *environment.values())):
        raise InputError("the command holds a null character")
    program = arguments[0] if arguments else ""
    place = Path(filler.config.outside.cwd or "", program).absolute() if "/" in program else program
    if not shutil.which(place, path=environment.get("PATH")):
        hint = "; list each argument on its own" if " " in program else ""
        raise InputError(f"the command's program, `{program}`, was not found or cannot run{hint}")


def _plain(value: object) -> str:
    """Text as it is, and the rest as JSON, which Hydra and most parsers also read."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, separators=(",", ":"))
