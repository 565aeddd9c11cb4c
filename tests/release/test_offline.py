"""Nothing contacts the network unless the user names a model id or a server.

The guard sees Python's sockets, in every process that a command starts. It cannot see a native library's own:
DuckDB is the only one in use that has any, and its settings are checked instead.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from tests.release.running import HERE, ROOT


class Guarded:
    """Starts Python under the guard, without the variables that make libraries hold telemetry back."""

    def __init__(self, folder):
        self.log = folder / "network.log"
        self.log.touch()
        kept = ("PATH", "LANG", "LD_LIBRARY_PATH", "OMP_NUM_THREADS", "STAGEWISE_HOME")
        self.environment = {name: os.environ[name] for name in kept if name in os.environ} | {
            "HOME": str(folder),
            "NETWORK_LOG": str(self.log),
            "PYTHONPATH": os.pathsep.join(map(str, (HERE / "guard", ROOT))),
            "STAGEWISE_TRACK": "2",
        }

    def start(self, *arguments, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=self.environment | variables, **pipes)

    def run(self, *arguments, code=0, **variables):
        process = self.start(*arguments, **variables)
        out, err = process.communicate(timeout=600)
        assert process.returncode == code, err
        return out + err

    def contacts(self):
        return set(self.log.read_text().splitlines())


@pytest.fixture
def guarded(tmp_path, workplace):
    return Guarded(tmp_path)


@pytest.mark.thorough
def test_no_command_opens_a_connection_even_while_it_logs_to_mlflow(guarded, home, cli):
    pytest.importorskip("torch", reason="the tour traces a profile")
    program = (
        "import sys, pathlib; from tests.release.tour import take_tour; take_tour(pathlib.Path(sys.argv[1]))"
    )
    guarded.run("-c", program, home)
    assert guarded.contacts() == set()
    assert any((home / "artifacts").rglob("*.html")), "MLflow logged nothing, so this proved too little"


@pytest.mark.parametrize("command", ["ui", "mlflow-ui"])
@pytest.mark.thorough
def test_a_server_stays_on_this_machine_and_stops_on_ctrl_c(guarded, command, interruptible):
    if command == "ui":
        pytest.importorskip("gradio")
    server = guarded.start(ROOT / "cli.py", command, "--port", "0", *["--json"] * (command == "mlflow-ui"))
    try:
        line = server.stdout.readline()
        assert line, server.stderr.read()
        address = urlsplit(line.strip() if command == "ui" else json.loads(line)["url"])
        assert address.hostname == "127.0.0.1"
        page = HTTPConnection(address.hostname, address.port, timeout=60)
        page.request("GET", "/")
        assert page.getresponse().status == 200
        page.close()
    finally:
        server.send_signal(signal.SIGINT)
        try:
            _, err = server.communicate(timeout=120)
        finally:
            server.terminate()
    assert server.returncode == 0 and "Traceback" not in err
    assert {contact for contact in guarded.contacts() if not contact.startswith("local")} == set()


def test_a_model_id_does_connect_and_the_guard_sees_it(guarded):
    # With no methods of its own, this server answers every request with an error.
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        output = guarded.run(ROOT / "cli.py", "models", "owner/name", code=1, HF_ENDPOINT=endpoint)
        hub.shutdown()
    assert "could not be reached" in output
    assert "local socket.connect 127.0.0.1" in guarded.contacts()


def test_the_guard_refuses_what_is_not_local(guarded):
    # Only the audit event is raised: no socket exists, and nothing is looked up.
    output = guarded.run("-c", "import sys; sys.audit('socket.getaddrinfo', 'elsewhere.invalid')", code=1)
    assert "PermissionError" in output
    assert guarded.contacts() == {"outside socket.getaddrinfo elsewhere.invalid"}


def test_duckdb_may_fetch_nothing(cli):
    names = "'autoinstall_known_extensions', 'autoload_known_extensions', 'enable_external_access'"
    rows = cli("sql", f"SELECT value FROM duckdb_settings() WHERE name IN ({names})", "--json").json
    assert rows == [{"value": "false"}] * 3
