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
from autotune.outside.verl.shell_script import Shell, Word
from autotune.outside.verl.shell_syntax import follow
from autotune.outside.verl.shell_words import UNKNOWN, UNSET, ShellError
from trainer.errors import InputError

_OVERRIDE = re.compile(r"(?:\+{0,2}|~)([A-Za-z_][\w.@/-]*)(?:=|(?<=\w)\Z)")
_DOTTED = re.compile(r"\+{0,2}[A-Za-z_]\w*(?:\.[\w-]+)+=")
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
        script = follow(read_limited(path))
        launches = list(_launches(script))
    except ShellError as error:
        raise InputError(f"{path} cannot be read as a shell script: {error}") from None
    except RecursionError:
        raise InputError(f"{path} nests its quotes, brackets or calls too deeply") from None
    if not launches:
        raise InputError(
            f"{path} passes verl no overrides; expected a command like `python3 -m "
            "verl.trainer.main_ppo data.train_batch_size=256 ...`. A YAML config goes under "
            "`base` as it is."
        )
    job = VerlJob()
    if len(launches) > 1:
        job.notes.append(f"The script starts {len(launches)} jobs; this is the first.")
    if rest := launches[0][1:]:
        job.notes.append(
            f"The command is cut in two before line {rest[0][0].line}, by a comment or a lost "
            "backslash. A shell would not pass verl what follows; it was read here all the same."
        )
    arguments = _after_program(job, path, [word for part in launches[0] for word in part])
    _read_config_files(job, path, arguments)
    for word in arguments:
        for text in re.split(f"(?<={UNKNOWN}) ", word.text):
            _read_argument(job, text, f"{path}:{word.line}")
    job.notes += _doubts(script, job)
    return job


def _launches(script: Shell) -> Iterator[list[list[Word]]]:
    """Each job, as its command and any that a comment or a lost backslash has cut off it."""
    jobs: list[list[list[Word]]] = []
    for command in script.commands:
        if jobs and _DOTTED.match(command[0].text):
            jobs[-1].append(command)
        elif command[0].text not in ("echo", "printf", "tee"):
            if any(_DOTTED.match(word.text) or _is_module(word.text) for word in command):
                jobs.append([command])
            else:
                jobs += _quoted_launches(command)
    return (job for job in jobs if any(_is_verls(word.text) for part in job for word in part))


def _quoted_launches(command: list[Word]) -> Iterator[list[list[Word]]]:
    """The job in `bash -c "python3 -m ..."`, or in `eval`."""
    for word in command:
        if re.search(r"\s-m\s", word.text):
            for job in _launches(follow(word.text)):
                yield [[Word(w.text, word.line + w.line - 1) for w in part] for part in job]


def _is_module(text: str) -> bool:
    return bool(re.fullmatch(r"verl\.trainer\.\w+", text))


def _is_verls(text: str) -> bool:
    key = text.lstrip("+").partition("=")[0]
    return _is_module(text) or (bool(_DOTTED.match(text)) and key in translation.known_keys())


def _after_program(job: VerlJob, path: Path, words: list[Word]) -> list[Word]:
    end = next((i for i, word in enumerate(words) if _DOTTED.match(word.text)), len(words))
    for index in reversed(range(end)):
        name = words[index].text
        if (
            (index and words[index - 1].text == "-m")
            or _is_module(name)
            or re.fullmatch(r"[^=]*\.py", name)
        ):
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
        if file := next(filter(Path.is_file, places), None):
            job.settings |= {setting.spelling: setting for setting in leaves(read_yaml(file))}
            _check_defaults(job)
        else:
            job.refuse(
                stem, str(script), "is a config file that was not found, and may set anything"
            )


def _check_defaults(job: VerlJob) -> None:
    if defaults := job.settings.get("defaults"):
        for name in defaults.value if isinstance(defaults.value, list) else ():
            if name != "_self_" and not _STOCK_CONFIG.fullmatch(str(name)):
                job.refuse(str(name), defaults.place, "is a further config, which was not read")


def _read_argument(job: VerlJob, text: str, place: str) -> None:
    found = _OVERRIDE.match(text)
    if not found or ("=" not in text and text[0] != "~"):
        if text.startswith(UNKNOWN):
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


def _doubts(script: Shell, job: VerlJob) -> Iterator[str]:
    for command in script.commands:
        if command[0].text in ("source", "."):
            yield f"Line {command[0].line} sources a file, which was not read: check what it sets."
    if script.taken_as_empty:
        names = ", ".join(sorted(script.taken_as_empty))
        yield f"The script tests {names}, which nothing sets here, so empty is assumed."
    if script.undecided and job.unknowable:
        names = ", ".join(f"{name} (line {line})" for name, line in script.undecided.items())
        yield f"Only running the script could decide its tests of {names}."
