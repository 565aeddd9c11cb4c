"""Model ids, against a small stand-in for the Hub on this machine."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from pipeline.ingest.hf import hub as hf_hub
from tests.analytic.tiny_configs import tiny_config

CONFIG = json.dumps(tiny_config("llama")).encode()
MODELOPT = b'{"quantization": {"quant_algo": "NVFP4"}}'
REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "no-config": (404, "EntryNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        name = self.path.split("/")[2]
        status, code = REFUSALS.get(name, (200, ""))
        if self.path.endswith("hf_quant_config.json") and name != "modelopt":
            status, code = REFUSALS["no-config"]
        self.body = MODELOPT if self.path.endswith("hf_quant_config.json") else CONFIG
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(self.body)}"')
        self.send_header("Content-Length", str(2**30 if name == "huge" else len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    return point


@pytest.fixture
def hub(point_at):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def dead_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def test_only_the_config_is_fetched_and_the_cache_serves_without_a_network(cli, hub, point_at, dead_port):
    fetched = cli("models", "acme/small", "--json").json
    assert (fetched["name"], fetched["shape"]["hidden"]) == ("acme/small", 256)
    assert {path.rsplit("/", 1)[1] for path in hub.paths} == {"config.json"}
    point_at(dead_port.getsockname()[1])
    assert cli("models", "acme/small", "--json").json == fetched


def test_a_revision_is_asked_for(cli, hub):
    cli("models", "acme/small@v2")
    assert hub.paths[0] == "/acme/small/resolve/v2/config.json"


@pytest.mark.parametrize(
    ("name", "words"),
    [("gated", "HF_TOKEN"), ("absent", "has no config.json"), ("no-config", "has no"), ("huge", "16 MiB")],
)
def test_refusals_name_their_cause(cli, hub, name, words):
    assert words in cli("models", f"acme/{name}", code=2).err


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "silent"])
def test_no_network_is_said_plainly(cli, point_at, dead_port, monkeypatch, silent):
    monkeypatch.setattr(hf_hub, "_TIMEOUT_S", 0.1)
    if silent:
        dead_port.listen()
    point_at(dead_port.getsockname()[1])
    error = cli("models", "acme/small", code=1).err
    assert "could not be reached" in error and "local config.json" in error


@pytest.mark.parametrize("text", ["llama3-70b", "lama3", "folder/typo", "acme/config.json", "./acme/small"])
def test_presets_and_mistyped_paths_never_reach_the_network(cli, hub, tmp_path, text):
    (tmp_path / "folder").mkdir()
    cli("models", text, code=0 if text == "llama3-70b" else 2)
    assert hub.paths == []


def test_infer_also_fetches_modelopts_file(cli, hub, point_at, dead_port):
    for _ in ("from the Hub", "from its cache"):
        for name, dtype in (("acme/modelopt", "nvfp4"), ("acme/small", "bf16")):
            result = cli("infer", "--model", name, "--concurrency", 1, "--json").json
            assert result["weight_dtype"] == dtype
            assert f"vllm serve {name} " in result["serve_command"]
        point_at(dead_port.getsockname()[1])
