"""Finds the job in a verl launch script, and the settings that the script gives it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune.config import keys
from autotune.config.layers import Layer, Setting, leaves, parse_overrides
from autotune.config.verl import translation
from autotune.config.yaml_files import read_limited, read_yaml
from autotune.outside.verl.shell_script import Command, follow
from autotune.outside.verl.shell_words import UNKNOWN, UNSET, ShellError, Word
from trainer.errors import InputError

_OVERRIDE = re.compile(r"(?:\+{0,2}|~)([A-Za-z_][\w.@/-]*)(?:=|(?<=\w)\Z)")
_DOTTED = re.compile(r"\+{0,2}[A-Za-z_]\w*(?:\.[\w-]+)+=")
_MODULE = re.compile(r"verl\.trainer\.\w+")
_PROGRAM = re.compile(r"(?:^|[./])main_(?:ppo|ppo_sync|dapo)(?:\.py)?$")
_STOCK_CONFIG = re.compile(r"(?:_generated_)?(?:ppo|dapo)_(?:[a-z]+_)?trainer")


@dataclass
class VerlJob:
    """What a script passes to verl."""

    settings: Layer = field(default_factory=dict)
    """Under the keys as written. What cannot be read at all is here with its `problem`."""
    unknowable: Layer = field(default_factory=dict)
    """Our keys whose values only running the script could tell."""
    notes: list[str] = field(default_factory=list)

    def refuse(self, name: str, place: str, problem: str) -> None:
        self.settings[name] = Setting(None, name, place, problem)


def read_launch(path: Path) -> VerlJob:
    try:
        commands = follow(read_limited(path))
        launches = list(_launches(commands))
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
    first, job = launches[0], VerlJob()
    if first.deferred or (len(launches) > 1 and not first.sure):
        raise InputError(
            f"{path}:{first.words[0].line}: verl is started inside a function or one of several "
            "branches, which are not followed. Keep one command, outside them."
        )
    if len(launches) > 1:
        job.notes.append(f"The script starts {len(launches)} jobs; this is the first.")
    arguments = _after_program(job, path, first.words)
    _read_config_files(job, path, arguments)
    for word in arguments:
        for text in re.split(f"(?<={UNKNOWN}) ", word.text):
            _read_argument(job, text, f"{path}:{word.line}")
    for name in (command.words[0] for command in commands):
        if name.text in ("source", "."):
            job.notes.append(f"Line {name.line} sources a file, which was not read: check it.")
        elif _DOTTED.match(name.text):
            raise InputError(
                f"{path}:{name.line}: a comment or a lost backslash cuts the command before this "
                "line, so a shell would not pass verl the rest. Mend the line above it."
            )
    return job


def _launches(commands: list[Command]) -> Iterator[Command]:
    for command in commands:
        if command.words[0].text in ("echo", "printf", "tee", "for", "set"):
            continue
        if any(_is_verls(word.text) for word in command.words):
            yield command
            continue
        for word in command.words:  # The job may be in `bash -c "python3 -m ..."`, or in `eval`.
            for job in _launches(follow(word.text)) if re.search(r"\s-m\s", word.text) else ():
                words = [Word(inner.text, word.line + inner.line - 1) for inner in job.words]
                yield Command(words, command.sure and job.sure, command.deferred or job.deferred)


def _is_verls(text: str) -> bool:
    key = text.lstrip("+").partition("=")[0]
    is_override = bool(_DOTTED.match(text)) and key in translation.known_keys()
    return is_override or bool(_MODULE.fullmatch(text))


def _after_program(job: VerlJob, path: Path, words: list[Word]) -> list[Word]:
    end = next((i for i, word in enumerate(words) if _DOTTED.match(word.text)), len(words))
    for index in reversed(range(end)):
        name = words[index].text
        after_flag = index and words[index - 1].text == "-m"
        if after_flag or _MODULE.fullmatch(name) or re.fullmatch(r"[^=]*\.py", name):
            if not _PROGRAM.search(name):
                problem = "is not verl's `main_ppo`, so it may train in quite another way"
                job.refuse(name, f"{path}:{words[index].line}", problem)
            return words[index + 1 :]
    job.notes.append("The script does not show which program it starts; `main_ppo` is assumed.")
    return words[end:]


def _read_config_files(job: VerlJob, script: Path, arguments: list[Word]) -> None:
    """Those of `--config-name` and of `@config.yaml`, which lie beneath the overrides."""
    line = "\n".join(word.text for word in arguments)
    folders = re.findall(r"^(?:--config-path|--config-dir|-cp|-cd)[=\n](.*)", line, re.M)
    for name in re.findall(r"^(?:(?:--config-name|-cn)[=\n]|@)(.+)", line, re.M):
        stem = name.removesuffix(".yaml")
        if _STOCK_CONFIG.fullmatch(stem):
            continue
        places = [
            start / Path(folder.replace(UNKNOWN, "?"), file.replace(UNKNOWN, "?")).expanduser()
            for start in (script.parent, Path())
            for folder in (*folders, "")
            for file in (name, f"{stem}.yaml")
        ]
        if not (file := next(filter(Path.is_file, places), None)):
            problem = "is a config file that was not found, and may set anything"
            job.refuse(stem, str(script), problem)
            continue
        job.settings |= {setting.spelling: setting for setting in leaves(read_yaml(file))}
        if (defaults := job.settings.get("defaults")) and isinstance(defaults.value, list):
            for other in map(str, defaults.value):
                if other != "_self_" and not _STOCK_CONFIG.fullmatch(other):
                    job.refuse(other, defaults.place, "is a further config, which was not read")


def _read_argument(job: VerlJob, text: str, place: str) -> None:
    found = _OVERRIDE.match(text)
    if not found or ("=" not in text and text[0] != "~"):
        if UNKNOWN in text.partition("=")[0]:
            job.notes.append(f"{place} passes arguments that only running the script could tell.")
        return
    key, value = found[1], text[found.end() :]
    ours = translation.canonical(key)
    job.settings.pop(key, None)
    job.unknowable.pop(ours, None)
    if text[0] == "~":
        job.refuse(key, place, "is deleted with `~`, which has no meaning here")
    elif value and not {UNKNOWN, UNSET} & set(value):
        parsed: dict[str, object] = {key: value}
        with suppress(InputError):  # Hydra's grammar is wider than YAML's
            parsed = parse_overrides([text])
        job.settings |= {setting.spelling: setting for setting in leaves(parsed, place=place)}
    elif keys.is_key(ours):
        job.unknowable[ours] = Setting("???", key, place)
    else:
        job.settings[key] = Setting("???" if value else None, key, place)
