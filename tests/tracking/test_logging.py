import csv
import html
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from datetime import datetime

import pytest

from pipeline.report.terminal import notice
from pipeline.spec.budget import Budget
from pipeline.spec.errors import InputError
from pipeline.spec.run import MeasuredRun, Measurement, RunSetup
from pipeline.spec.strategy import Layout
from pipeline.store.searches import save_search
from pipeline.tracking.client import connect
from pipeline.tracking.destination import Destination
from pipeline.tracking.logbook import open_logbook
from pipeline.tracking.records import RunRecord
from pipeline.workflows.runs import ingest_runs
from pipeline.workflows.tracking import check_track, track_search
from tests.store.values import add_profile, add_search, make_search
from tests.tracking.runs import ROOT, add_small_search, logged_ranks, logged_runs


def test_what_a_search_looks_like_in_mlflow(store):
    origin = {
        "cluster": "east",
        "device": "h100",
        "framework_version": "0.16",
        "tags": {"a (b)/../": "'; drop"},
    }
    profile_id, profile = add_profile(store, "<script>", model="o'brien 50%", **origin)
    search = add_search(store, profile_id, profile, candidates=12, tags={"mlflow.parentRunId": "x"})
    track_search(store, search.search_id, "all")
    assert logged_ranks(store, search) == list(range(1, 13))
    runs, best = logged_runs(store, kind="candidate"), search.result.candidates[0]
    assert [run.data.metrics["rank"] for run in runs] == list(range(1, 13)), "the default order is best first"
    first = runs[0]
    assert (
        first.info.run_name
        == f"Recommended: tp2 sp pp2 dp4 mb1 zero1 recompute-1 | h100 | {search.search_id[:8]}"
    )
    assert {
        "tp": "2",
        "layers_per_stage": "32,32",
        "device": "h100",
        "search_id": search.search_id,
    }.items() <= first.data.params.items()
    assert first.data.metrics["step_time_s"] == best.step_time_s
    assert first.data.metrics["peak_memory_bytes"] == best.peak_memory_bytes
    assert {
        "cluster": "east",
        "device": "h100",
        "framework_version": "0.16",
    }.items() <= first.data.tags.items()
    assert "'; drop" in first.data.tags.values()
    assert "--tensor-model-parallel-size 2" in first.data.tags["launch_flags"]
    assert ["launch_flags" in run.data.tags for run in runs] == [True] * 10 + [False] * 2
    assert runs[-1].data.tags["launch_command"] == f"stagewise export {search.search_id}:12"

    [parent], [profile_run] = logged_runs(store, kind="search"), logged_runs(store, kind="profile")
    with connect(Destination(store.home)) as client:
        assert client.get_experiment(parent.info.experiment_id).name == "stagewise/o'brien 50%"
        per_stage = client.get_metric_history(first.info.run_id, "stage_memory_bytes")
        curve = client.get_metric_history(profile_run.info.run_id, "layer/tp1 seq2048/backward_us")
    assert {each.step: each.value for each in per_stage} == {s.stage: s.memory_bytes for s in best.stages}
    assert {each.step: each.value for each in curve} == {1: 2000, 2: 4000}
    artifacts = store.home / "artifacts" / parent.info.run_id / "artifacts"
    with (artifacts / "candidates.csv").open() as file:
        times = [float(row["step_time_s"]) for row in csv.DictReader(file)]
    assert times == [candidate.step_time_s for candidate in search.result.candidates]
    assert search.search_id in (artifacts / "report.html").read_text("utf-8")


def test_track_completes_what_was_left_and_adds_nothing_twice(store, cli):
    search = add_small_search(store, 5)
    track_search(store, search.search_id, "none")
    assert logged_runs(store) == []
    track_search(store, search.search_id, "2")
    assert logged_ranks(store, search) == [1, 2]
    assert "3 candidates are not logged" in cli("track", "--status").out
    assert cli("track", "last", "--json").json["new_runs"] == 3
    again = cli("track", "--json").json
    assert (again["new_runs"], again["searches"][0]["logged"]) == (0, 5)
    assert logged_ranks(store, search) == [1, 2, 3, 4, 5]


def test_a_measured_run_shows_on_its_candidate(store, cli, tmp_path):
    search = add_small_search(store)
    track_search(store, search.search_id, "1")
    table = tmp_path / "run.csv"
    table.write_text(
        "devices,seq_len,global_batch,micro_batch,tp,pp,dp,step_time_s\n16,2048,64,1,2,2,4,1.5\n"
    )
    cli("ingest", table, "--candidate", "last:3", "--track", "1")
    assert logged_ranks(store, search) == [1, 3]
    ingest_runs(store, [MeasuredRun(RunSetup(tp=2), Measurement("ok", 1.25, 2**30))], candidate="last:1")
    cli("track", "--best", 1)
    first, third = (run.data.metrics for run in logged_runs(store, kind="candidate"))
    assert (first["measured_step_time_s"], first["measured_peak_memory_bytes"]) == (1.25, 2**30)
    assert third["measured_over_predicted"] == pytest.approx(1.5 / 1.2)


def test_corrected_labels_update_the_same_run(store, cli):
    add_profile(store, cluster="east")
    cli("track")
    [before] = logged_runs(store)
    cli("label", "profile", "tiny", "--cluster", "west")
    assert cli("track", "--json").json["updated_runs"] == 1
    [after] = logged_runs(store)
    assert (after.info.run_id, after.data.tags["cluster"]) == (before.info.run_id, "west")


def test_a_deleted_experiment_is_restored(store, cli):
    search = add_small_search(store)
    cli("track")
    with connect(Destination(store.home)) as client:
        client.delete_experiment(client.get_experiment_by_name("stagewise/gpt").experiment_id)
    assert "restored" in cli("track").err
    assert logged_ranks(store, search) == [1, 2, 3]


def test_a_search_in_which_nothing_fits_is_one_run(store):
    search = add_small_search(store, 0)
    track_search(store, search.search_id)
    assert [run.data.tags["best_strategy"] for run in logged_runs(store, kind="search")] == ["nothing fits"]


def test_a_plain_record_is_logged_once_and_a_failed_artifact_is_tried_again(store, capsys):
    texts = iter([None, "{}"])
    record = RunRecord(
        "inference", "k'1", "m", "name", datetime(2026, 3, 1), {"long": "x" * 9000}, {"nan": float("nan")},
        artifacts={"a.json": lambda: next(texts).strip()},
    )  # fmt: skip
    links = set()
    with open_logbook(Destination(store.home), notice) as logbook:
        for _ in range(3):
            logbook.log(record)
            links.add(logbook.link("/ui", record.kind, record.key))
    [run] = logged_runs(store)
    assert links == {f"/ui/#/experiments/1/runs/{run.info.run_id}?workflowType=machine_learning"}
    assert (run.info.status, run.data.metrics) == ("FINISHED", {})
    assert capsys.readouterr().err.count("a.json of inference k'1 is not logged") == 1


@pytest.mark.parametrize(("listens", "message"), [(False, "cannot be reached"), (True, "does not answer")])
def test_a_dead_or_silent_server_costs_a_warning(store, cli, monkeypatch, capsys, listens, message):
    search = add_small_search(store)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{server.getsockname()[1]}")
        track_search(store, search.search_id)
        warning = " ".join(capsys.readouterr().err.split())
        assert message in warning and f"stagewise track {search.search_id}" in warning
        assert "secret" not in warning + cli("track", code=1).err


def test_a_damaged_database_says_how_to_rebuild_it(store, cli, capsys):
    search = add_small_search(store)
    (store.home / "mlflow.db").write_text("not a database" * 100)
    assert "Delete it" in cli("track", code=1).err
    track_search(store, search.search_id)
    assert "Delete it" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["some", "-1", "1.5"])
def test_a_bad_mode(mode):
    with pytest.raises(InputError, match="--track"):
        check_track(mode)


def test_logging_at_home_opens_no_connection(store):
    """Outside CI and pytest, where MLflow's telemetry is on unless it is turned off."""
    search = add_small_search(store)
    program = f"""
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("network:", arguments[1:], flush=True)
        os._exit(9)
sys.addaudithook(refuse)
from pipeline.store.store import Store
from pipeline.workflows.tracking import track_search
track_search(Store(), {search.search_id!r})
from mlflow.telemetry import get_telemetry_client
assert get_telemetry_client() is None
assert not [name for name in os.environ if name.startswith("MLFLOW_")]
"""
    plain = {name: os.environ[name] for name in ("PATH", "STAGEWISE_HOME")}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=plain, check=True)
    assert logged_ranks(store, search) == [1, 2, 3]


def test_status_reads_a_read_only_home_without_writing(store, cli, monkeypatch):
    """Root may write anywhere, so the home only claims to be read-only, and is then seen to be untouched."""
    add_small_search(store)
    cli("track", "--best", 2)
    shutil.rmtree(store.home / "tracking")
    before = {path: path.stat().st_mtime_ns for path in store.home.rglob("*")}
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != store.home and access(path, mode))
    assert cli("track", "--status", "--json").json["searches"][0]["logged"] == 2
    assert {path: path.stat().st_mtime_ns for path in store.home.rglob("*")} == before


def test_a_plan_with_recompute_per_stage_shows_its_launcher_and_never_the_bare_flags(store, cli):
    search = make_search(*add_profile(store), candidates=1)
    [plan] = search.result.candidates
    plan = replace(plan, strategy=replace(plan.strategy, recompute_counts=(9, 2)))
    save_search(store, replace(search, result=replace(search.result, candidates=(plan,))))
    cli("track")
    launcher = cli("export", "last:1").out
    assert launcher.startswith("#!") and "CUDA_DEVICE_MAX_CONNECTIONS" in launcher
    [parent], run = logged_runs(store, kind="search"), logged_runs(store, kind="candidate")[0]
    assert run.data.tags["launch_recipe"] == launcher and "launch_flags" not in run.data.tags
    assert launcher in run.data.tags["mlflow.note.content"]
    report = (store.home / "artifacts" / parent.info.run_id / "artifacts" / "report.html").read_text("utf-8")
    shown = re.search(r'<pre class="recipe">(.*?)</pre>', report, re.DOTALL)[1]
    assert html.unescape(re.sub(r"</?span>", "", shown)) == launcher.rstrip()


def test_the_recommended_plan_is_logged_whatever_its_rank_with_days_and_cost(store, cli):
    search = make_search(*add_profile(store), candidates=14, budget=Budget(2e9, 2.5, goodput=0.8))
    plans = tuple(replace(each, recommended=each.rank == 13) for each in search.result.candidates)
    save_search(store, replace(search, result=replace(search.result, candidates=plans)))
    cli("track", "--best", 1)
    [parent], (fastest, chosen) = logged_runs(store, kind="search"), logged_runs(store, kind="candidate")
    assert [run.data.tags["recommended"] for run in (fastest, chosen)] == ["False", "True"]
    assert parent.data.metrics["recommended_rank"] == chosen.data.metrics["rank"] == 13
    assert chosen.info.run_name.startswith("Recommended: ") and "launch_recipe" in chosen.data.tags
    assert set(Layout._fields) - chosen.data.params.keys() <= {"dispatcher", "tp_overlap", "dp_shard"}
    for run in (parent, chosen):
        assert run.data.tags["mlflow.note.content"].startswith("**Launch TP2 PP2 DP4, distributed optimizer")
    days = 2e9 / (64 * 2048) * plans[12].step_time_s / 0.8 / 86400
    assert chosen.data.metrics["days"] == pytest.approx(days)
    assert chosen.data.metrics["cost"] == pytest.approx(days * 24 * 16 * 2.5)
