"""`autotune plan`: what a run or a sweep will need."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from autotune.cluster.planning import Needs


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[CONFIG_OR_SPACE] [KEY=VALUE]...",
            help="A run config or a search space, then overrides.",
        ),
    ],
    gpus: Annotated[
        int | None, typer.Option(min=0, help="GPUs to plan for.", show_default="this machine's")
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(min=2, metavar="GB", help="Of each.", show_default="this machine's, or 80"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate memory, disk and time from the models' config.json, and say what makes it fit."""
    from autotune.cluster.planning import Hardware, heaviest
    from autotune.config.loading import file_and_overrides, load_run_config
    from autotune.config.search_space import load_search_space
    from autotune.config.yaml_files import read_yaml

    path, overrides = file_and_overrides(arguments)
    is_space = path is not None and "parameters" in read_yaml(path)
    if path and is_space:
        configs = load_search_space(path, overrides).corners
    else:
        configs = [load_run_config(path, overrides)]
    needs = heaviest(configs, Hardware.given(configs[0], gpus, gpu_memory))
    if as_json:
        print(json.dumps(_as_json(needs), indent=2))
        return
    subject = "The largest trial" if is_space else "The run"
    print(f"{subject} {'fits' if needs.fits else 'does not fit'} {needs.hardware}.\n")
    for label, text in _rows(needs):
        print(f"  {label:<14}{text}")
    if advice := needs.advice():
        print("", *advice, sep="\n")


def _parts(needs: "Needs") -> dict[str, float]:
    names = ("weights", "optimizer", "gradients", "activations", "sampling")
    return {name: _gb(getattr(needs.footprint, name)) for name in names}


def _as_json(needs: "Needs") -> dict[str, object]:
    steps = None if needs.config.epochs else needs.config.steps
    hours = steps and needs.hardware.gpus and round(steps * needs.step_gpu_hours, 2)
    return {
        "fits": needs.fits,
        "gpu_gb": _gb(needs.gpu_bytes),
        "host_gb": _gb(needs.host_bytes),
        "disk_gb": _gb(needs.disk_bytes),
        "advice": needs.advice(),
        "parts_gb": _parts(needs),
        "tokens": steps and steps * needs.step_tokens,
        "gpu_hours": hours or None,
    }


def _rows(needs: "Needs") -> Iterator[tuple[str, str]]:
    config, footprint, kept = needs.config, needs.footprint, needs.snapshots
    if not footprint.parameters:
        yield "Model", "the task's own, which is tiny"
        return
    size, trained = footprint.parameters / 1e6, footprint.trained_parameters / 1e6
    yield "Model", f"{size:,.0f}M parameters; {trained:,.1f}M are trained"
    if needs.hardware.gpus:
        peak, least = _gb(needs.gpu_bytes), _gb(needs.least_bytes)
        yield "Each GPU", f"{peak:g} GB at the peak, {least:g} GB at least"
    yield from ((f"  {name}", f"{size:g} GB") for name, size in _parts(needs).items())
    yield "Host memory", f"{_gb(needs.host_bytes):g} GB"
    yield "Disk", f"up to {_gb(needs.disk_bytes):g} GB; a smaller disk keeps fewer snapshots"
    copies = {"state": "yes", "weights": "yes, of the weights alone", None: "no"}
    yield "Undo", copies[kept.undo]
    where = f"yes, to {kept.keep} snapshots {'in memory' if kept.in_memory else 'on disk'}"
    yield "Rollback", where if config.watchdog.mode in ("auto", "table") else "no"
    steps, span = (1, "a step") if config.epochs else (config.steps, f"in {config.steps} steps")
    yield "Tokens", f"up to {steps * needs.step_tokens:,} {span}, at the length limits"
    if needs.hardware.gpus:
        yield (
            "GPU-hours",
            f"very roughly {steps * needs.step_gpu_hours:.2g} {span}, for those tokens",
        )


def _gb(count: float) -> float:
    from trainer.footprint import GB

    return round(count / GB, 2 if count < 1e10 else 1)
