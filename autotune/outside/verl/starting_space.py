"""Turns a verl launch script into a search space around its values."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.config import keys
from autotune.config.layers import Layer, Setting, refused, translated_layer, without_ignored
from autotune.config.loading import ConflictError, resolve
from autotune.config.run_config import RunConfig
from autotune.config.verl import translation
from autotune.config.verl.key_table import ALIASES, NOTHING
from autotune.config.yaml_files import dump_yaml
from autotune.outside.verl.launch_script import VerlJob, read_launch
from autotune.report.text import printable
from trainer.algorithms.registry import algorithm_named
from trainer.errors import InputError

_IN_REWARD = "algorithm.use_kl_in_reward"


def space_from_script(path: Path, ignore: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The YAML of a search space whose base is the script's config, and what to tell the user."""
    job = read_launch(path)
    base = _base(job, path, ignore)
    try:
        config = resolve(base)
    except ConflictError as error:
        raise InputError(f"{path}: {error}") from None
    parameters = dict(_ranges(config))
    if len(parameters) > 1 and "actor.lr" not in map(translation.canonical, job.settings):
        parameters.pop("actor.lr", None)
        base["actor.lr"] = Setting("auto", "actor.lr")
        job.notes.append(
            "The script sets no learning rate, so every trial, yours too, finds its own in "
            "place of verl's default of 1e-6."
        )
    # With every swept key in `base`, the user's own config is the first trial.
    own = keys.flatten(config)
    base |= _left_open(job, config)
    values = {
        key: base[key].value if key in base else own[key]
        for key in own | base
        if key in base or key in parameters
    }
    comments = [f"From {path.name}. Your own values run first, for the others to beat."]
    comments += job.notes
    lines = [f"# {line}\n" for text in comments for line in textwrap.wrap(printable(text), 98)]
    lines += [dump_yaml({"base": values, "trials": 8, "baselines": []}), "parameters:\n"]
    lines += [f"  {key}: {span}\n" for key, span in parameters.items()]
    return "".join(lines), [printable(note) for note in job.notes]


def _base(job: VerlJob, path: Path, ignore: Sequence[str]) -> Layer:
    """Our keys. Where the script is silent, verl's defaults hold and not ours."""
    named = {"ignore_keys": Setting(list(ignore), "ignore_keys")} if ignore else {}
    settings = without_ignored(job.settings | named)
    written = {key: setting for key, setting in settings.items() if not setting.problem}
    values = {key: setting.value for key, setting in written.items()}
    defaults = _defaults(values, job.notes)
    if "rollout.n" in job.unknowable:
        del defaults["actor_rollout_ref.rollout.n"]  # 1 would be refused for GRPO
    layer, ignored = translated_layer({k: Setting(v, k) for k, v in defaults.items()} | written)
    layer |= {key: setting for key, setting in settings.items() if setting.problem}
    problems = refused(layer)
    # Another program's keys are not worth listing one by one.
    _refuse([s for s in problems if "`main_ppo`" in s.problem] or problems, path)
    if ignored := [key for key in ignored if key in written]:
        job.notes.append(f"These verl keys mean nothing here: {', '.join(ignored)}.")
    if values.get("trainer.total_epochs") and "steps" in layer:
        job.notes.append("verl would also stop after `total_epochs`; here only `steps` counts.")
    if layer["kl.placement"].value == "loss":
        # As `kl.coef`, the weight is one that the watchdog can raise. In verl it never adapts.
        layer["kl.coef"] = layer.pop("kl.loss_coef")
        layer.pop("kl.controller", None)
    return {k: s for k, s in layer.items() if keys.is_key(k) and s.value is not None}


def _refuse(settings: list[Setting], path: Path) -> None:
    if settings:
        lines = [printable(str(setting.error(setting.problem))) for setting in settings]
        options = shlex.join(f"--ignore={setting.spelling}" for setting in settings)
        lines += [
            'To run the script as it is, under the watchdog, end its command with "$@" and set',
            f'  command: [bash, {path}, "actor_rollout_ref.actor.optim.lr={{actor.lr}}"]',
            f"To train here without these settings, add {options}",
        ]
        raise InputError("\n".join(lines))


def _left_open(job: VerlJob, config: RunConfig) -> Layer:
    """`???` for what could not be read, so that the space does not run until it is filled in."""
    unknowable = dict(job.unknowable)
    if "kl.placement" in unknowable:
        unknowable["kl.coef"] = unknowable["kl.placement"]
    elif config.kl.placement == "loss" and "kl.loss_coef" in unknowable:
        unknowable["kl.coef"] = unknowable.pop("kl.loss_coef")
    job.notes += [
        f"Set `{key}` under `base`: {setting.place} takes it from a command, an argument or a "
        "variable that is not set."
        for key, setting in unknowable.items()
    ]
    return unknowable


def _defaults(written: dict[str, object], notes: list[str]) -> dict[str, object]:
    given = translation.translate(written).values
    defaults = {
        alias.verl: alias.default
        for alias in ALIASES
        if alias.verl and alias.default is not NOTHING
        if translation.canonical(alias.verl) not in given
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
    if config.actor.lr != "auto":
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
