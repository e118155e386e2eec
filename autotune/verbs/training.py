"""One guarded run, from a config to a finished folder."""

import hashlib
import logging
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.cluster import machine, nodes
from autotune.cluster.connection import check_address, ray_cluster, ray_is_running
from autotune.config.fingerprints import without_acceptance
from autotune.config.from_python import as_files, kept
from autotune.config.layers import Layer
from autotune.config.loading import (
    ConfigSource,
    Overrides,
    dump_config,
    flatten,
    load_run_config,
    read_layer,
    resolve,
    with_values,
)
from autotune.config.run_config import RunConfig
from autotune.config.upgrades import same_defaults
from autotune.process.interrupts import Interrupted, deferred_signals
from autotune.process.telemetry import switch_off_telemetry
from autotune.report import quiet
from autotune.report.live import live_view
from autotune.report.mirrors import mirroring
from autotune.report.summary import print_summary
from autotune.run.resuming import Resumption
from autotune.store import run_records
from autotune.store.ownership import owned, refuse_taken, remove_folder
from autotune.store.run_folder import OUTSIDE_TRAINER, RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.verbs.opening import open_run
from trainer.errors import InputError
from trainer.progress import show_on_stderr

if TYPE_CHECKING:
    import pandas

    from autotune.verbs.continuing import Origin

logger = logging.getLogger(__name__)


class RunResult(run_records.RunResult):
    """How a run ended, and where it is."""

    path: Path = Path()

    def metrics(self) -> "pandas.DataFrame":
        """A row for each step."""
        return RunFolder(self.path).metrics_frame()


def train(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    preset: str | None = None,
    address: str | None = None,
    start_from: str | Path | None = None,
    progress: bool = True,
) -> RunResult:
    """Do what `autotune train` does. Bad input raises `InputError`."""
    switch_off_telemetry()
    if progress:
        show_on_stderr()
    out = Path(out) if out else None
    resolved, origin = load(as_files(config) or None, as_files(overrides), preset, start_from, out)
    check(resolved)
    check_workers(resolved, address)
    folder = run_folder(resolved, out, origin)
    result = run_to_end(resolved, folder, address, show_progress=progress, origin=origin)
    if progress:
        print_summary(folder)
    return RunResult(**dict(result), path=folder.path)


def load(
    source: ConfigSource | None,
    overrides: Overrides,
    preset: str | None,
    start_from: str | Path | None,
    out: Path | None,
) -> "tuple[RunConfig, Origin | None]":
    """There is an origin only as long as the run in `out` has yet to take over from it."""
    if start_from is None:
        return _as_begun(read_layer(source, overrides, preset), out), None
    from autotune.verbs.continuing import Wishes, going_on

    return going_on(Path(start_from), Wishes(source, overrides, preset), out)


def _as_begun(layer: Layer, out: Path | None) -> RunConfig:
    """A run that release 0.1.0 began keeps the defaults that it had."""
    config = resolve(layer)
    with suppress(InputError):
        former = resolve(layer, former=True)
        path = RunFolder(out or _default_folder(without_acceptance(former))).config_path
        if path.exists() and same_defaults(flatten(load_run_config(path)), flatten(former)):
            return former
    return config


def check(config: RunConfig) -> None:
    """Refuse a missing model, file or program before anything is written."""
    if config.command:
        from autotune.outside.command.placeholders import check_command

        check_command(config)
    else:
        from trainer.inputs.check import check_inputs

        check_inputs(config)


def check_workers(config: RunConfig, address: str | None) -> None:
    """Refuse workers that this machine has no room for, unless a cluster is to hold them."""
    if not _has_actors(config):
        if address:
            raise InputError(
                "--address places our own trainer's workers on a cluster, and needs `workers` "
                "of 2 or more; one worker, or a `command`, runs where autotune does"
            )
    elif not address and not ray_is_running() and config.workers > machine.cores():
        raise InputError(
            f"`workers` is {config.workers}, but this machine has {machine.cores()} core(s); "
            "lower it, or join a larger cluster with --address"
        )


def run_folder(config: RunConfig, out: Path | None, origin: "Origin | None" = None) -> RunFolder:
    """`out`, or a folder named after the config, so that the same command finds it again."""
    if origin:
        origin.check(config, out)
    out = out or _default_folder(without_acceptance(config))
    if StudyFolder(out).exists():
        raise InputError(f"{out} holds a sweep; give the run a folder of its own")
    folder = RunFolder(out)
    refuse_taken(folder)
    return folder


def run_to_end(
    config: RunConfig,
    folder: RunFolder,
    address: str | None = None,
    *,
    show_progress: bool = False,
    origin: "Origin | None" = None,
) -> run_records.RunResult:
    # A new run's probe loads the model, which can take minutes.
    if address and not ray_is_running() and not folder.metrics_path.exists():
        check_address(address)
    with owned(folder, *[OUTSIDE_TRAINER] * bool(config.command)), ExitStack() as stack:
        begun = bool(folder.read_metrics())
        resumption, config = Resumption(config, folder), without_acceptance(config)
        config = _kept_in(folder, config)
        if not begun:
            remove_folder(folder.history_path)
        config = resumption.with_history(config, origin.history(config) if origin else None)
        if show_progress:
            stack.enter_context(quiet.log_to(folder.log_path))
        if not begun and not config.command:
            _probe(config, show_progress)
        stack.enter_context(mirroring(folder, config.tracking))
        if show_progress:
            stack.enter_context(live_view(folder))
        if (result := folder.read_result()) and result.status != "failed":
            resumption.record(config)
            return result
        if _has_actors(config):
            stack.enter_context(ray_cluster(address, say=quiet.say))
        if address:
            nodes.check_shared(folder.path, [config])
        resumption.record(config)
        _take_over(origin, config, folder)
        try:
            return _drive(config, folder)
        except InputError:
            raise
        except Exception:
            if (result := folder.read_result()) is None:
                raise
            logger.exception("The run failed")
            return result


def _kept_in(folder: RunFolder, config: RunConfig) -> RunConfig:
    home, flat = folder.from_python_path, flatten(config)
    return with_values(config, {k: new for k, v in flat.items() if (new := kept(v, home)) != v})


def _take_over(origin: "Origin | None", config: RunConfig, folder: RunFolder) -> None:
    if origin:
        origin.start(config, folder)
    elif folder.origin_path.exists() and folder.checkpoints.read() is None:
        raise InputError(f"{folder.path} has no checkpoint; start it again with its --from")


def _default_folder(config: RunConfig) -> Path:
    name = config.task or "run"
    digest = hashlib.sha256(dump_config(config, Path()).encode()).hexdigest()[:8]
    own = Path("studies", f"{name}-{digest}")
    # The digest covers every key, so a release with other keys gave the same run another name.
    for path in [] if own.exists() else sorted(own.parent.glob(f"{name}-{'[0-9a-f]' * 8}")):
        with suppress(InputError):
            both = load_run_config(RunFolder(path).config_path), config
            old, new = ({k: kept(v, None) for k, v in flatten(one).items()} for one in both)
            if old == new:
                return path
    return own


def _has_actors(config: RunConfig) -> bool:
    return config.workers > 1 and not config.command


def _probe(config: RunConfig, show: bool) -> None:
    from trainer.inputs.probe import probe

    for line in probe(config).lines:
        (quiet.say if show else logger.info)(line)


def _drive(config: RunConfig, folder: RunFolder) -> run_records.RunResult:
    with deferred_signals() as stop, closing(open_run(config, folder, keep=True)) as run:
        while not stop.signal:
            if run.advance() is None:
                return run.finish()
        run.checkpoint()
        raise Interrupted(stop.signal)
