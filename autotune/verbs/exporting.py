"""Exports a study's winner or a run: as a config, as another trainer's settings, or as weights."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Literal

from autotune.config.loading import dump_config, flatten, load_run_config, with_values
from autotune.config.run_config import RunConfig
from autotune.config.trl_names import ARGUMENTS
from autotune.config.verl.key_table import ALIASES
from autotune.config.verl.translation import is_verl_key
from autotune.config.yaml_files import dump_yaml
from autotune.outside.command.placeholders import reaches
from autotune.outside.export import Export
from autotune.outside.trl.export import to_trl
from autotune.outside.verl.export import overrides, to_verl
from autotune.pilot.lr_schedule import found_schedule, tuned_rates
from autotune.report.advice import winner
from autotune.report.answer import answer_for
from autotune.report.model_card import model_card
from autotune.report.overview import Folder, Overview, read_overview
from autotune.report.text import setting
from autotune.run.steering import Requests, in_force, with_changes
from autotune.store import ownership
from autotune.store.outputs import write_output
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult, Value
from autotune.store.study_folder import StudyFolder, open_folder
from autotune.store.study_records import TrialRecord
from trainer.errors import InputError
from trainer.signals import Signals

Target = Literal["autotune", "verl", "trl", "model"]
_DOUBTFUL = ("no gain", "unclear", "unreliable", "worse", "one answer", "unmeasured")
_ENOUGH_OF_A_RUN = 0.6


def export(path: Path, target: Target, out: Path | None) -> tuple[str, list[str]]:
    """What belongs on standard output, and the notes for a person to read."""
    folder = open_folder(path)
    run, ending, notes = _chosen(folder)
    overview = read_overview(folder)
    if (answer := answer_for(overview)).standing in _DOUBTFUL:
        notes.append(f"warning: {answer.headline}")
    elif overview.manifest:
        notes.append(f"{answer.headline} {dict(answer.facts).get('How sure', '')}")
    if overview.manifest and not overview.finished:
        ended = f"{len(overview.ended)} of {overview.asked} trials have ended"
        notes.append(f"warning: it is only the best so far, since {ended}.")
    config = load_run_config(run.config_path)
    if target == "model":
        written, said = _model(config, run, out or Path(f"{path.resolve().name}-model"))
        adapter = "".join(f", and its adapter alone to {place}" for place in written[1:])
        said.append(f"Wrote the model to {written[0]}{adapter}. `from_pretrained` loads it.")
        inputs = folder.read_inputs()
        result = run.read_result() if run.model_path.is_dir() else None
        for place in written:
            local = inputs.fingerprints if inputs else ()
            card = model_card(config, result, local, adapter=place != written[0])
            (place / "README.md").write_text(card, encoding="utf-8")
        return "".join(f"{place}\n" for place in written), [*notes, *said]
    if target == "autotune":
        made = Requests(run.forgiving()).changes(config)
        text = dump_config(with_changes(config, made), out.parent if out else Path())
    else:
        settled = in_force(config, run, ending)
        config, moved = _without_autopilot(config, overview, run, settled, target)
        text, said = _for_trainer(config, target)
        notes += [*moved, *said]
    if out is None:
        return text, notes
    if out.name == RunFolder(out.parent).config_path.name and RunFolder(out.parent).read_metrics():
        raise InputError(f"{out} is the record of a run; name another file")
    write_output(out, text)
    return "", [*notes, f"Wrote {out}."]


def _chosen(folder: Folder) -> tuple[RunFolder, RunResult | TrialRecord | None, list[str]]:
    """The run to export, how it ended, and any warning about that."""
    if isinstance(folder, StudyFolder):
        best = winner(folder, "export")
        return folder.run(best.number), best, []
    if (result := folder.read_result()) is None:
        return folder, None, ["warning: this run has not finished."]
    cause = "; ".join(result.problems) or result.reason or result.status
    notes = [] if result.healthy else [f"warning: this run did not end healthy: {cause}"]
    return folder, None if result.status == "failed" else result, notes


def _without_autopilot(
    config: RunConfig, overview: Overview, run: RunFolder, settled: dict[str, Value], target: Target
) -> tuple[RunConfig, list[str]]:
    """A trainer without the autopilot starts from where the autopilot ended up."""
    notes, config = [], with_values(config, {"changes": []})
    # Read only when needed: a damaged line must not stop the export of fixed values.
    metrics, incidents = cache(run.read_metrics), cache(run.read_incidents)
    if config.actor.lr == "auto" and "actor.lr" not in settled:
        settled = settled | found_schedule(metrics(), incidents())
        if "actor.lr" not in settled:
            raise InputError(f"{target} needs a learning rate, and this run has not found one")
    if found_its_lr := "actor.lr_schedule" in settled:
        fitted = len(tuned_rates(metrics(), incidents()))
        if not config.epochs and fitted < _ENOUGH_OF_A_RUN * config.steps:
            notes.append(
                f"warning: the schedule was fitted to only {fitted} of the {config.steps} steps."
            )
    # Only vLLM gives an `engine_kl`.
    if config.rollout.engine == "auto" and not run.forgiving().read_curves(["engine_kl"]):
        config = with_values(config, {"rollout.engine": "native"})
    before = flatten(config)
    if settled := {key: value for key, value in settled.items() if value != before.get(key)}:
        moved = ", ".join(
            f"{key}={setting(value)} (from {setting(before.get(key))})"
            for key, value in settled.items()
        )
        unaided = overview.best and overview.rerun(overview.best, settled=True)
        standing = (
            "`--confirm` ran them from step 0 without its help."
            if unaided and not unaided.failure_rate
            else "They are untested: no healthy run from step 0 has confirmed them "
            "(`autotune sweep --confirm` does)."
        )
        notes.append(f"Using the values that were last in force: {moved}. {standing}")
        config = with_values(config, settled)
    if config.kl.controller == "hold" and (held := _as_held(metrics())):
        if found_its_lr:
            del held["actor.lr"]  # The schedule is already that of the rates which `hold` used.
        elif config.actor.lr_schedule != "constant":
            held["actor.lr_schedule"] = "constant"
        values = ", ".join(f"{key}={setting(value)}" for key, value in held.items())
        notes.append(
            f"warning: {target} has no `hold` controller, so it will not keep KL at its target. "
            f"Using the medians of what `hold` chose, untested: {values}."
        )
        config = with_values(config, held)
    return config, notes


def _for_trainer(config: RunConfig, target: Target) -> tuple[str, list[str]]:
    notes = []
    exported = to_verl(config) if target == "verl" else to_trl(config)
    if config.command:
        exported = _as_commanded(config, exported, target)
    if exported.missing:
        notes.append("\n  ".join(["No counterpart, so not exported:", *exported.missing]))
    notes += [f"warning: {warning}" for warning in exported.warnings]
    if target == "trl":
        return dump_yaml(exported.settings), notes
    return "".join(f"{override}\n" for override in overrides(exported.settings)), notes


def _as_held(metrics: Sequence[Signals]) -> dict[str, Value]:
    """From the run's second half, when KL has reached its target."""
    steps = [(s.lr, s.kl_coef) for s in metrics if s.lr and s.kl_coef is not None]
    if not (late := steps[len(steps) // 2 :]):
        return {}
    lr, coef = (float(f"{median(values):.3g}") for values in zip(*late, strict=True))
    return {"kl.controller": "fixed", "actor.lr": lr, "kl.coef": coef}


def _as_commanded(config: RunConfig, exported: Export, target: Target) -> Export:
    """Only what the command was told. It never ran with our defaults for the other keys."""
    command, own = config.command or (), config.outside.values
    known = {name: value for name, value in own.items() if target == "verl" and is_verl_key(name)}
    missing = [f"outside.values.{name}={own[name]}" for name in own if name not in known]
    if all(reaches(config, command, alias.key) for alias in ALIASES):
        return Export(exported.settings | known, exported.missing + missing, exported.warnings)
    told = {alias.key for alias in ALIASES if reaches(config, command, alias.key)}
    if told & {"kl.coef", "kl.loss_coef"}:
        told |= {"kl.coef", "kl.loss_coef", "kl.placement", "beta"}
    names = told | {
        name for a in ALIASES if a.key in told for name in (a.verl, ARGUMENTS.get(a.key))
    }
    settings = {name: value for name, value in exported.settings.items() if name in names}
    warning = "These are only the values that `command` was given; its script holds the rest."
    return Export(settings | known, missing, [warning])


def _model(config: RunConfig, run: RunFolder, out: Path) -> tuple[list[Path], list[str]]:
    if config.command:
        kept = run.model_path.resolve() if run.model_path.exists() else None
        where = f"the one it returned is {kept}" if kept else "this run kept none"
        raise InputError(f"an outside trainer's checkpoints are in its own format; {where}")
    checkpoint = None if run.model_path.is_dir() else run.checkpoints.read()
    if not (checkpoint or run.model_path.is_dir()):
        raise InputError(
            f"{run.path} holds no model: it has not saved yet, or `checkpoint.save_model` is off"
        )
    ownership.verified(run.model_path)
    from trainer.export import check_base, export_model
    from trainer.inputs.setup import model_folder

    if checkpoint is None:
        has_adapter = config.model.lora_rank or config.model.adapter
        ours = ownership.read_list(run.model_path)
        foreign = [one.name for one in run.model_path.iterdir() if ours and one.name not in ours]
        base = model_folder(config) if has_adapter else None
        return export_model(run.model_path, base, out, foreign), []
    from trainer.build import build_learner

    check_base(run.checkpoints.trainer_path(checkpoint), model_folder(config))
    alone = with_values(config, {"workers": 1, "rollout.engine": "native"})
    with closing(build_learner(alone)) as learner, TemporaryDirectory() as saved:
        learner.load(run.checkpoints.trainer_path(checkpoint))
        learner.save_model(Path(saved))
        written = export_model(Path(saved), model_folder(config), out)
    return written, [
        f"This is the model of its checkpoint, at step {checkpoint.step}; nothing chose it."
    ]
