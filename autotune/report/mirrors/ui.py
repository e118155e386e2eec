"""Serve MLflow's UI for a folder, after rebuilding whatever its mirror lacks."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from filelock import Timeout

from autotune.report.mirrors import chosen_tracking_uri, log_path, sole_writer
from autotune.report.overview import Folder, read_overview
from autotune.report.quiet import log_to, say
from autotune.store.ownership import MIRROR_NAMES, claim
from trainer.errors import InputError

_HOST, _USUAL_PORT = "127.0.0.1", 5000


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
    page = _catch_up(folder)
    from autotune.report.mirrors.mlflow_database import artifacts_uri, database_uri

    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)),
        *("--backend-store-uri", uri or database_uri(folder), "--workers", "1"),
        *("--default-artifact-root", artifacts_uri(folder), "--no-serve-artifacts"),
    ]
    # These are for MLflow's other products, and the jobs would take gigabytes.
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    with log_path(folder).open("ab") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.2)
        if server.poll() is None:
            print(f"Ctrl-C stops it. Open:\nhttp://{_HOST}:{port}/{page}", flush=True)
        server.wait()
        print(f"error: MLflow's server ended; see {log_path(folder)}", file=sys.stderr)
        return 1
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _catch_up(folder: Folder) -> str:
    """Returns the page of the UI that lists the folder's runs, where that is known."""
    overview = read_overview(folder)
    # A run in progress has a mirror of its own, which holds the lock.
    with suppress(Timeout), sole_writer(folder, timeout_s=0), log_to(log_path(folder)):
        from autotune.report.mirrors.to_mlflow import MlflowMirror

        mirror = MlflowMirror(folder)
        mirror.sync(overview, last=not overview.active)
        return mirror.save_view(overview)
    return ""


def _free_port(asked: int | None) -> int:
    for port in (asked,) if asked else (_USUAL_PORT, 0):
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"port {asked} is in use or not allowed; choose another with --port")


def _answers(port: int) -> bool:
    with suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
        return True
    return False
