"""Starts a private Ray on loopback, or joins the user's cluster. Nothing else calls `ray.init`."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from autotune.cluster import leftovers, machine
from autotune.process.environment import variables
from autotune.process.telemetry import switch_off_telemetry
from trainer.errors import InputError

_OBJECT_STORE_BYTES = 200 * 2**20
_JOIN_TIMEOUT_S = 10
_GONE_AFTER_S = 5


@contextlib.contextmanager
def ray_cluster(
    address: str | None = None, *, cpus: int | None = None, say: Callable[[str], None] = print
) -> Iterator[None]:
    """Ray for the length of the block: the cluster at `address`, or one of our own.

    A Ray that the caller has already started is used as it is, and left running. If a joined
    cluster goes away, `say` is told so, and the process ends.
    """
    if ray_is_running():
        yield
        return
    switch_off_telemetry()
    with _joined(address, say) if address else _private(cpus or machine.cores()):
        yield


def ray_is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def check_address(address: str) -> None:
    """Refuse an address where nothing listens, which Ray itself retries for many minutes."""
    if "://" in address:
        raise InputError(
            f"--address {address}: Ray Client is not supported; run autotune on a node of the "
            "cluster, with --address auto or HOST:PORT"
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise _cannot_join(address, "write the address as HOST:PORT, or `auto`")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _JOIN_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise _cannot_join(address, error) from error


@contextlib.contextmanager
def local_only(scratch: Path) -> Iterator[None]:
    """Inside this block, a Ray node starts on loopback, marked as ours and without its probes."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        # Without a token of its own, Ray would write one in the user's home.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        leftovers.MARK: str(scratch),
        # Workers rename themselves, which would otherwise wipe the mark.
        "SPT_NOENV": "1",
        # At Ray's own niceness of 15, any other program on the machine would starve the trials.
        "RAY_worker_niceness": "0",
    }
    with variables(environment):
        from ray._private import node, ray_constants, services

        with (
            # The caller may have imported Ray before the variable was set.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # The API server asks cloud metadata addresses where it runs, and has no switch.
            mock.patch.object(node.Node, "start_api_server"),
            # The autoscaler has nothing to scale, and starting it costs a second.
            mock.patch.object(node.Node, "start_monitor"),
            # A signal to our process group must leave the trials alive to save a checkpoint.
            mock.patch.object(services, "ConsolePopen", partial(subprocess.Popen, process_group=0)),
        ):
            yield


@contextlib.contextmanager
def _private(cpus: int) -> Iterator[None]:
    with leftovers.scratch_folder() as scratch:
        try:
            with local_only(scratch):
                _init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=machine.gpus(),
                    # Left to detect TPUs, Ray asks a metadata address.
                    resources={"TPU": 0},
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=str(scratch),
                )
            yield
        finally:
            _shutdown()


@contextlib.contextmanager
def _joined(address: str, say: Callable[[str], None]) -> Iterator[None]:
    import ray

    check_address(address)
    done = threading.Event()
    try:
        try:
            _init(address=address)
        except (OSError, ValueError, RuntimeError) as error:
            raise _cannot_join(address, error) from error
        head = ray.get_runtime_context().gcs_address
        threading.Thread(target=_watch, args=(head, done, say), daemon=True).start()
        yield
    finally:
        done.set()
        _shutdown()


def _watch(head: str, done: threading.Event, say: Callable[[str], None]) -> None:
    """Without its head, Ray blocks for a minute and then ends this process without a word."""
    host, _, port = head.rpartition(":")
    refusals = 0
    while not done.wait(1):
        try:
            socket.create_connection((host.strip("[]"), int(port)), _JOIN_TIMEOUT_S).close()
            refusals = 0
        except OSError as error:
            refusals += isinstance(error, ConnectionRefusedError)
        if refusals >= _GONE_AFTER_S:
            say(
                f"error: the Ray cluster at {head} has shut down, as it does when its job is "
                "pre-empted. The same command resumes from the last checkpoints."
            )
            os._exit(1)  # the main thread may be inside Ray, where no exception reaches it


def _cannot_join(address: str, cause: object) -> InputError:
    return InputError(f"cannot join a Ray cluster at {address}: {cause}")


def _init(**options: object) -> None:
    import ray

    # SIGTERM must reach the handler that saves a checkpoint. Ray has two of its own: one exits,
    # and the other aborts the process three seconds later.
    with (
        mock.patch("ray._private.utils.set_sigterm_handler"),
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        ray.init(configure_logging=False, logging_level=logging.ERROR, **options)


def _shutdown() -> None:
    if "ray" in sys.modules:
        from ray import _raylet, shutdown

        shutdown()
        # The next cluster of this process has another token.
        _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
