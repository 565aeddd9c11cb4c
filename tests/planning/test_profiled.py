"""A profile prices its own model, so another one named beside it is refused."""

import json

import pytest

from tests.planning.test_one_price import script_of

JOB = ("--profile", "p", "--nodes", 8, "--global-batch", 512)
PLAN = {"nodes": 8, "seq_len": 2048, "global_batch": 512, "micro_batch": 1, "tp": 2, "pp": 2}


@pytest.fixture(params=["with its shape", "without"])
def profile(request, cli, tmp_path):
    folder, points = tmp_path / "profile", ("--seq-len", 2048, "--tp", 2, "--micro-batch", 1)
    cli("estimate", "--model", "llama3-8b", "--device", "h100-sxm-80gb", *points, "-o", folder)
    document = json.loads((folder / "profile.json").read_text()) | {"model": "ours", "source": "measured"}
    if request.param == "without":
        del document["shape"]
    (folder / "profile.json").write_text(json.dumps(document))
    cli("ingest", folder, "--name", "p")


@pytest.mark.usefixtures("profile")
def test_a_shape_that_contradicts_the_profile_is_refused(cli, tmp_path):
    own = script_of("llama3-8b", PLAN)
    (tmp_path / "own.sh").write_text(own)
    (tmp_path / "wide.sh").write_text(own.replace("--ffn-hidden-size 14336", "--ffn-hidden-size 57344"))
    cli("simulate", *JOB, "--script", tmp_path / "own.sh")
    cli("simulate", *JOB, "--model", "llama3-8b")
    for other in (("--script", tmp_path / "wide.sh"), ("--model", "mixtral-8x7b")):
        assert "leave out --profile" in " ".join(cli("search", *JOB, *other, code=2).err.split())


@pytest.mark.usefixtures("profile")
def test_an_mfu_above_the_peak_is_warned_of(cli):
    job = (*JOB, "--model", "llama3-8b", "--json")
    assert "impossible" not in " ".join(cli("simulate", *job).json["notes"])
    for command in ("simulate", "search"):
        assert "is impossible" in " ".join(cli(command, *job, "--device", "h20-96gb").json["notes"])
