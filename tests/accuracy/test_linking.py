"""Measured runs in the store, and their links to candidates."""

import pytest

from tests.accuracy.logs import dump, steps
from tests.accuracy.tables import write_runs


@pytest.fixture
def search(cli):
    job = "--model llama3-8b --device h100-sxm-80gb --nodes 1 --global-batch 32 --seq-len 4096"
    return cli("search", *f"{job} --tp 2 --pp 2 --vpp 1 --cp 1 --zero 1 --no-overlap --json".split()).json


@pytest.fixture
def ingest(cli, tmp_path):
    def run(*options, **arguments):
        log = tmp_path / "job.log"
        log.write_text(dump(**arguments) + steps([9000, 8000, 2500]))
        outcome = cli("ingest", log, *options)
        return " ".join((outcome.out + outcome.err).split())

    return run


def launched(candidate):
    first, last = candidate["layers_per_stage"]
    return {
        "micro_batch_size": candidate["micro_batch"],
        "sequence_parallel": candidate["sp"],
        "decoder_first_pipeline_num_layers": first,
        "decoder_last_pipeline_num_layers": last,
    }


def test_a_log_is_matched_to_the_plan_that_it_ran(cli, search, ingest):
    ran = [one for one in search["candidates"] if one["recompute"] == "none"][1]
    assert f"{search['search_id']}:{ran['rank']}" in ingest(**launched(ran))
    (row,) = cli("sql", "--named", "predicted_vs_actual", "--json").json
    assert row["error_percent"] == pytest.approx(100 * (ran["step_time_s"] / 2.5 - 1), abs=0.051)
    # The log names no device: the search's profile prices it.
    (run,) = cli("validate", "--json").json["runs"]
    assert run["predicted_step_time_s"] == pytest.approx(ran["step_time_s"], rel=1e-9)


@pytest.mark.parametrize(
    "change", [{"seq_length": 2048}, {"ffn_hidden_size": 11008}, {"tensor_model_parallel_size": 4}]
)
def test_a_run_of_something_else_is_not_matched(cli, search, ingest, change):
    assert "Linked" not in ingest(**launched(search["candidates"][0]) | change)
    assert cli("sql", "--named", "predicted_vs_actual", "--json").json == []


def test_a_named_candidate_is_linked_with_a_warning_and_the_link_stays(cli, search, ingest):
    assert "seq_len 2048, not 4096" in ingest("--candidate", "last:2", seq_length=2048)
    ingest("--cluster", "east", seq_length=2048)
    assert cli("sql", "SELECT rank, cluster FROM measured_runs", "--json").json == [
        {"rank": 2, "cluster": "east"}
    ]


def test_ingesting_twice_stores_once_but_repeats_in_a_file_are_kept(cli, tmp_path):
    path = write_runs(
        tmp_path / "runs.csv", [{"step_time_s": 2.0}, {"step_time_s": 2.0}, {"step_time_s": 2.1}]
    )
    cli("ingest", path)
    cli("ingest", path)
    assert cli("sql", "SELECT count(*) AS n FROM measured_runs", "--json").json == [{"n": 3}]
    from_store, from_file = (cli("validate", *where, "--json").json["summary"] for where in ((), (path,)))
    assert from_store == from_file


def test_a_bundle_carries_runs_and_calibrations(cli, tmp_path):
    cli("ingest", write_runs(tmp_path / "runs.csv", [{"step_time_s": 3.0}, {"tp": 2, "step_time_s": 3.2}]))
    cli("calibrate", "--name", "ours")
    cli("bundle", "export", tmp_path / "all.bundle")
    cli("bundle", "import", tmp_path / "all.bundle", "--home", tmp_path / "other")
    here, there = (
        cli("validate", "--calibration", "ours", "--json", *home).json
        for home in ((), ("--home", tmp_path / "other"))
    )
    assert here == there
