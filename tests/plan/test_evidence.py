"""A result says what it rests on, and an ordinary slip gets an answer that helps."""

import pytest

from tests.accuracy.tables import write_runs
from tests.ingest.files import native_folder

JOB = ("--device", "h100-sxm-80gb", "--seq-len", 2048, "--nodes", 1, "--global-batch", 8)


def test_an_estimate_with_no_traffic_between_blocks_claims_no_measured_link(cli):
    assert (
        cli("simulate", "--model", "llama3-8b", *JOB, "--tp", 8, "--json").json["link_label"] == "estimated"
    )


def test_no_rank_gets_more_than_its_groups_tokens(cli):
    plan = ("simulate", "--model", "qwen3-30b-a3b", *JOB, "--ep", 8, "--json", "--imbalance")
    less, most, beyond = (cli(*plan, factor).json for factor in (7, 8, 30))
    assert less["step_time_s"] < most["step_time_s"] == pytest.approx(beyond["step_time_s"])
    assert any("write 1.3" in note for note in beyond["notes"])


@pytest.mark.parametrize(("framework", "told"), [("megatron-deepspeed", True), ("megatron-core", False)])
def test_a_framework_that_is_no_target_is_named(cli, tmp_path, framework, told):
    cli("ingest", native_folder(tmp_path / "tiny", framework=framework))
    notes = cli("search", "--profile", "tiny", "--nodes", 1, "--global-batch", 8, "--json").json["notes"]
    assert any("is no launch target" in note for note in notes) == told


def test_runs_that_cannot_be_priced_are_named_as_they_ran_and_fail_the_command(cli, tmp_path):
    cli("ingest", native_folder(tmp_path / "tiny"))
    runs = write_runs(tmp_path / "runs.csv", [{"tp": 8, "zero": 1}])
    (run,) = cli("validate", runs, "--profile", "tiny", "--json", code=1).json["runs"]
    assert "zero1" in run["reason"]


def test_an_estimate_replaces_an_estimate_but_never_measurements(cli, tmp_path):
    estimate = ("estimate", "--model", "gpt2", "--device", "h100-sxm-80gb", "--tp", 1, "--seq-len")
    for length in (64, 128):
        cli(*estimate, length, "-o", tmp_path / "estimated")
    measured = native_folder(tmp_path / "tiny")
    before = (measured / "blocks.csv").read_text()
    assert "no estimate" in cli(*estimate, 256, "-o", measured, code=2).err
    assert (measured / "blocks.csv").read_text() == before
    assert len(cli("profiles", "--json").json) == 2


def test_ingest_says_where_a_bundle_or_a_script_goes(cli, tmp_path):
    cli("ingest", native_folder(tmp_path / "tiny"))
    cli("bundle", "export", tmp_path / "all.zip")
    (tmp_path / "train.sh").write_text("torchrun pretrain_gpt.py")
    assert "bundle import" in cli("ingest", tmp_path / "all.zip", code=2).err
    assert "--script" in cli("ingest", tmp_path / "train.sh", code=2).err
