"""Serve MLflow's UI for a folder, after rebuilding whatever its mirror lacks."""

import os
import socket
import sys
import time
from contextlib import suppress

from filelock import Timeout

from autotune.process.interrupts import deferred_signals
from autotune.report.mirrors import chosen_tracking_uri, log_path, sole_writer
from autotune.report.overview import Folder, read_overview
from autotune.report.quiet import log_to, say
from autotune.store.folder import MIRROR_NAMES
from autotune.store.ownership import claim
from trainer.child import Program
from trainer.errors import InputError

_HOST, _USUAL_PORT = "127.0.0.1", 5000
# These are for MLflow's other products, and the jobs would take gigabytes.
_LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


def serve(folder: Folder, port: int | None) -> int:
    """Returns the exit code."""
    claim(folder, MIRROR_NAMES)
    uri = chosen_tracking_uri()
    if uri and uri.startswith(("http", "databricks")):
        _catch_up(folder)
        say("MLFLOW_TRACKING_URI names a server with its own UI. The folder is mirrored there.")
        return 0
    port = _free_port(port)
    say("Starting MLflow...")
    page = f"http://{_HOST}:{port}/{_catch_up(folder)}"
    from autotune.report.mirrors.mlflow_database import artifacts_uri, database_uri

    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)),
        *("--backend-store-uri", uri or database_uri(folder), "--workers", "1"),
        *("--default-artifact-root", artifacts_uri(folder), "--no-serve-artifacts"),
    ]
    with log_path(folder).open("ab") as log, deferred_signals() as stop:
        server, announced = Program(command, log, env=os.environ | _LEAN), False
        while server.process.poll() is None and not stop.signal:
            time.sleep(0.2)
            with suppress(OSError):  # It is not listening yet.
                if not announced:
                    socket.create_connection((_HOST, port), timeout=1).close()
                    announced = True
                    print(f"Ctrl-C stops it. Open:\n{page}", flush=True)
        server.stop()
    if not stop.signal:
        print(f"error: MLflow's server ended; see {log_path(folder)}", file=sys.stderr)
    return 128 + stop.signal if stop.signal else 1


def _catch_up(folder: Folder) -> str:
    """Returns the page of the UI that lists the folder's runs, where that is known."""
    overview = read_overview(folder)
    # A run in progress has a mirror of its own, which holds the lock.
    with suppress(Timeout), sole_writer(folder, timeout_s=0), log_to(log_path(folder)):
        from autotune.report.mirrors.to_mlflow import MlflowMirror

        mirror = MlflowMirror(folder)
        mirror.sync(overview, last=not overview.active)
        return f"#/experiments/{mirror.experiment}/runs?workflowType=machine_learning"
    return ""


def _free_port(asked: int | None) -> int:
    for port in (asked,) if asked else (_USUAL_PORT, 0):
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"port {asked} is in use or not allowed; choose another with --port")
