"""Turns a verl launch script into a search space around its values."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autotune.config import keys
from autotune.config.layers import Setting, leaves, parse_overrides, unknown
from autotune.config.loading import ConflictError, resolve
from autotune.config.run_config import RunConfig
from autotune.config.yaml_files import dump_yaml, read_limited
from autotune.integrations.verl import translation
from autotune.integrations.verl.key_table import ALIASES, NEUTRAL, NOTHING
from autotune.integrations.verl.shell_script import Script, Word
from autotune.integrations.verl.shell_words import UNKNOWN, ShellError
from trainer.algorithms.registry import algorithm_named
from trainer.errors import InputError

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_]\w*(?:\.[\w-]+)+=")
_IN_REWARD = "algorithm.use_kl_in_reward"
_VERL_DEFAULTS = {
    alias.verl: alias.default for alias in ALIASES if alias.verl and alias.default is not NOTHING
}


@dataclass
class VerlJob:
    """What a script passes to verl."""

    settings: dict[str, Setting] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def space_from_script(path: Path) -> tuple[str, list[str]]:
    """The YAML of a search space whose base is the script's config, and what to tell the user."""
    launch = read_launch(path)
    base = _base(launch)
    try:
        config = resolve(base)
    except ConflictError as error:
        raise InputError(f"{path}: {error}") from None
    parameters = dict(_ranges(config))
    # With every swept key in `base`, the user's own config is the first trial.
    own = keys.flatten(config)
    values = {
        key: base[key].value if key in base else own[key]
        for key in own | base
        if key in base or key in parameters
    }
    comments = [f"From {path.name}. Your own values run first, for the others to beat."]
    comments += launch.notes
    lines = [f"# {line}\n" for text in comments for line in textwrap.wrap(_printable(text), 98)]
    lines += [dump_yaml({"base": values, "trials": 8, "baselines": []}), "parameters:\n"]
    lines += [f"  {key}: {span}\n" for key, span in parameters.items()]
    return "".join(lines), [_printable(note) for note in launch.notes]


def read_launch(path: Path) -> VerlJob:
    text = read_limited(path)
    try:
        script = Script(text)
        launches = list(_launches(script))
    except ShellError as error:
        raise InputError(f"{path} cannot be read as a shell script: {error}") from None
    except RecursionError:
        raise InputError(f"{path} nests its quotes or brackets too deeply") from None
    if not launches:
        raise InputError(
            f"{path} passes verl no overrides; expected a command like `python3 -m "
            "verl.trainer.main_ppo data.train_batch_size=256 ...`. A YAML config goes under "
            "`base` as it is."
        )
    launch = VerlJob()
    if len(launches) > 1:
        launch.notes.append(f"The script starts {len(launches)} jobs; this is the first.")
    for word in launches[0]:
        _read_word(launch, word, f"{path}:{word.line}")
    if guessed := ", ".join(f"{name} (line {line})" for name, line in script.guessed.items()):
        launch.notes.append(
            f"Only running the script could tell how it sets {guessed}; each has its first value."
        )
    return launch


def _launches(script: Script) -> Iterator[list[Word]]:
    jobs: list[list[Word]] = []
    for command in filter(None, script.commands):
        if jobs and _OVERRIDE.match(command[0].text):
            jobs[-1] += command  # a comment or a lost backslash has cut the command in two
        elif command[0].text not in ("echo", "printf", "tee"):
            if any(_OVERRIDE.match(word.text) for word in command):
                jobs.append(command)
            else:
                jobs += _quoted_launches(command)
    return (job for job in jobs if any(_is_verls(word.text) for word in job))


def _quoted_launches(command: list[Word]) -> Iterator[list[Word]]:
    """The job in `bash -c "python3 -m ..."`, or in `eval`."""
    for word in command:
        if re.search(r"\s-m\s", word.text):
            for job in _launches(Script(word.text)):
                yield [Word(inner.text, word.line + inner.line - 1) for inner in job]


def _is_verls(text: str) -> bool:
    key = text.lstrip("+").partition("=")[0]
    return bool(_OVERRIDE.match(text)) and key in translation.known_keys()


def _read_word(launch: VerlJob, word: Word, place: str) -> None:
    key = word.text.lstrip("+").partition("=")[0]
    if word.text.startswith(("--config-name", "--config-path", "--config-dir")):
        note = "The script names a config file, which was not read: add that file's values."
        launch.notes += [note] * (note not in launch.notes)
    if not _OVERRIDE.match(word.text):
        return
    launch.settings.pop(key, None)
    meaningless = translation.canonical(key) == key and not keys.is_key(key)
    if meaningless and not translation.translate({key: None}).ignored:
        if not word.text.startswith("+"):
            hint = f"If your own verl has it, write `++{key}`, which Hydra also accepts."
            raise InputError(f"{unknown(Setting(None, key, place))}\n{hint}")
        launch.notes.append(f"`{key}` is not one of verl's own keys, and was left out.")
    elif UNKNOWN not in word.text and (key in NEUTRAL or not meaningless):
        for setting in leaves(parse_overrides([word.text]), place=place):
            launch.settings[setting.spelling] = setting
    elif meaningless:
        launch.settings[key] = Setting(None, key, place)
    else:
        launch.notes.append(
            f"Set `{translation.canonical(key)}` under `base`: {place} takes it from a command, an "
            "argument or a variable that is not set."
        )


def _base(launch: VerlJob) -> dict[str, Setting]:
    """Our keys. Where the script is silent, verl's defaults hold and not ours."""
    written = {key: setting.value for key, setting in launch.settings.items()}
    defaults = _defaults(written, launch.notes)
    translated = translation.translate(defaults | written)
    if ignored := [key for key in translated.ignored if key in written]:
        launch.notes.append(f"These verl keys mean nothing here: {', '.join(ignored)}.")
    launch.notes += [f"{caution}." for caution in translated.cautions]
    base = {}
    for key, value in translated.values.items():
        source = launch.settings.get(translated.origins[key], Setting(value, key))
        base[key] = Setting(value, source.spelling, source.place)
    if base["kl.placement"].value == "loss":
        # As `kl.coef`, the weight is one that the watchdog can raise. In verl it never adapts.
        base["kl.coef"] = base.pop("kl.loss_coef")
        base.pop("kl.controller", None)
    return {key: setting for key, setting in base.items() if setting.value is not None}


def _defaults(written: dict[str, object], notes: list[str]) -> dict[str, object]:
    given = translation.translate(written).values
    defaults = {
        key: value
        for key, value in _VERL_DEFAULTS.items()
        if translation.canonical(key) not in given
    }
    if not given.get("model.lora_rank"):
        defaults.pop("actor_rollout_ref.model.lora_alpha", None)
    if _IN_REWARD not in written and given.get("kl.placement", "reward") == "reward":
        defaults[_IN_REWARD] = bool(given.get("kl.coef"))
        if defaults[_IN_REWARD]:
            notes.append(
                f"The script sets a KL coefficient but not `{_IN_REWARD}`. It acts here, as in "
                "verl before 0.4; later releases ignore it."
            )
    return defaults


def _ranges(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Few and narrow: a large model affords about eight trials, and the user's values do work."""
    yield "actor.lr", _around(config.actor.lr, 3, 5)
    if algorithm_named(config.algorithm).needs_critic:
        yield "critic.lr", _around(config.critic.lr, 3, 3)
    kl = config.kl
    if kl.coef:
        yield "kl.coef", _around(kl.coef, 5, 10)
    if kl.coef and kl.controller != "fixed":
        yield "kl.target", _around(kl.target, 3, 1.5)
    batch = config.data.batch_size
    mini = config.actor.mini_batch_size or batch
    sizes = [
        size
        for size in (mini // 2, mini, mini * 2)
        if size == mini
        or (size and batch % size == 0 and size * config.rollout.n % config.workers == 0)
    ]
    if len(sizes) > 1:
        yield "actor.mini_batch_size", str(sizes)


def _around(value: float, down: float, up: float) -> str:
    return f"{{low: {value / down:.2g}, high: {value * up:.2g}, log: true}}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
