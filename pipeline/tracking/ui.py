"""Runs MLflow's web UI on a store, for as long as a `with` block lasts."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from pipeline.spec.errors import InputError
from pipeline.tracking.client import prepare_database
from pipeline.tracking.destination import QUIET_ENVIRONMENT, Destination, TrackingError

DEFAULT_PORT = 5000

_START_TIMEOUT_S = 180


@contextmanager
def serve(
    destination: Destination, host: str, port: int | None
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """The address and the process of a server that answers. Without a port, the first free one from 5000."""
    port = _free_port(host, port)
    log = destination.state / f"ui-{port}.log"
    command = [
        *(
            sys.executable,
            "-P",
            "-m",
            "mlflow",
            "server",
            "--host",
            host,
            "--port",
            str(port),
            "--workers",
            "1",
        ),
        *("--artifacts-destination", destination.artifacts.as_uri()),
    ]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": destination.uri or prepare_database(destination),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | QUIET_ENVIRONMENT | settings,
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        local = "127.0.0.1" if host == "0.0.0.0" else host
        while not _answers(local, port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise TrackingError(f"The MLflow UI did not start. Its output is in {log}.")
            time.sleep(0.25)
        yield f"http://{local}:{port}", server
    finally:
        _stop(server)


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(timeout=15)
    except subprocess.TimeoutExpired:
        # MLflow passes this on, and uvicorn then drops its connections. A kill would leave uvicorn running.
        server.send_signal(signal.SIGINT)
        server.wait()


def _free_port(host: str, wanted: int | None) -> int:
    for port in range(DEFAULT_PORT, DEFAULT_PORT + 100) if wanted is None else [wanted]:
        try:
            with socket.create_server((host, port)) as listener:
                return int(listener.getsockname()[1])
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
    raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.")


def _answers(host: str, port: int) -> bool:
    # Not urllib, which would send the request to a proxy named in the environment.
    connection = http.client.HTTPConnection(host, port, timeout=5)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
