"""What `autotune eval` is pointed at: a model, an adapter, a run or a study's winner."""

from pathlib import Path

from autotune.config.loading import load_run_config
from autotune.report.advice import winner
from autotune.store import ownership
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from trainer.data.hub import check_model
from trainer.errors import InputError
from trainer.models.adapter import base_of
from trainer.models.config import ModelConfig

_HOW = {"device", "dtype", "max_tokens", "fast_path"}
"""The keys under `model` that say how it is run, and not which it is."""


def run_named(name: str) -> RunFolder | None:
    study, run = StudyFolder(Path(name)), RunFolder(Path(name))
    if study.exists():
        return study.run(winner(study, "score").number)
    return run if run.exists() else None


def model_named(name: str, run: RunFolder | None, asked: ModelConfig) -> ModelConfig:
    """Its weights, run as `asked` says. That may also name the base of an adapter."""
    how = asked.model_dump(include=_HOW)
    if run:
        return _trained(run).model_copy(update=how)
    try:
        check_model(name, "the model")
    except InputError as error:
        try:
            base = base_of(name)
        except InputError:
            raise error from None
        check_model(path := asked.source or base, f"model.path, the base of {name}")
        return ModelConfig(path=path, adapter=name, quantization=asked.quantization, **how)
    return ModelConfig(path=name, **how)


def _trained(run: RunFolder) -> ModelConfig:
    from trainer.export import check_base
    from trainer.inputs.setup import model_folder

    config = load_run_config(run.config_path)
    if config.command or not run.model_path.is_dir():
        raise InputError(
            f"{run.path} holds no finished model of our trainer's. Name a model's folder, such "
            "as the one that `autotune export --to model` writes from a checkpoint."
        )
    ownership.verified(run.model_path)
    if not (config.model.lora_rank or config.model.adapter):
        return ModelConfig(path=str(run.model_path))
    check_base(run.model_path, base := model_folder(config))
    quantization = config.model.quantization
    return ModelConfig(path=str(base), adapter=str(run.model_path), quantization=quantization)
