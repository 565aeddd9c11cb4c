"""`compare` as users run it."""

import csv
import shutil
from dataclasses import replace

import pytest

from pipeline.store.store import Store
from tests.history.values import JOB_OPTIONS, make_profile, noisy, slow_block, slow_link, store_profile

OLD = make_profile()
SPLIT = ("--pp", 2, "--layers-per-stage", "7,5")


@pytest.fixture
def store(home):
    store = Store(home)
    store_profile(store, OLD, framework_version="0.15.1")
    store_profile(store, slow_block(OLD, "head", "backward_us", 4), name="new", framework_version="0.15.2")
    return store


def causes(document):
    return {(each["block"], each["term"]): each["change_s"] for each in document["contributions"]}


def simulated_s(cli, profile, *options):
    return cli("simulate", "--profile", profile, *options, "--json").json["step_time_s"]


def edited_copy(source, folder, file, column, factor, where):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("runs.csv"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    rows = list(csv.DictReader((source / file).read_text().splitlines()))
    for row in filter(where, rows):
        row[column] = float(row[column]) * factor
    with (folder / file).open("w", newline="") as output:
        writer = csv.DictWriter(output, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("blocks.csv", "backward_us", 1.3, lambda row: row["block"] == "layer"), ("layer", "backward")),
        (("blocks.csv", "backward_us", 4, lambda row: row["block"] == "head"), ("head", "backward")),
        (("links.csv", "time_us", 2, lambda row: row["nodes"] == "2"), ("send_recv inter-node", "send")),
    ],
)
def test_a_slowed_copy_of_a_real_profile_is_named_first_with_its_size(cli, data, tmp_path, edit, cause):
    source = data / "native" / "opt350m-gh200"
    cli("ingest", source, "--name", "a")
    cli("ingest", edited_copy(source, tmp_path / "b", *edit), "--name", "b")
    plan = ("--nodes", 2, "--global-batch", 32, "--tp", 4, "--pp", 2, "--layers-per-stage", "14,10")
    expected_s = simulated_s(cli, "b", *plan) - simulated_s(cli, "a", *plan)
    document = cli("compare", "a", "b", *plan, "--json").json
    assert expected_s > 0
    assert document["total_change_s"] == pytest.approx(expected_s)
    assert causes(document) == pytest.approx({cause: expected_s})


def test_without_a_job_it_names_the_block_and_the_version(cli, store):
    document = cli("compare", "old", "new", "--json").json
    assert document["blocks"][0] | {"block": "head", "quantity": "backward"} == document["blocks"][0]
    assert document["blocks"][0]["ratio"] == pytest.approx(4)
    assert document["environment"] == [{"name": "framework_version", "before": "0.15.1", "after": "0.15.2"}]
    assert (document["total_change_s"], document["contributions"]) == (None, [])
    assert "Largest change: head, backward, +300.0%" in cli("compare", "old", "new").out


def test_it_holds_the_best_plan_and_says_which_now_wins(cli, store):
    job = (*JOB_OPTIONS, "--pp", 2, "--vpp", 1)
    old, new = (
        cli("search", "--profile", name, *job, "--json").json["candidates"][0] for name in ("old", "new")
    )
    document = cli("compare", "old", "new", *job, "--json").json
    assert document["before"]["step_time_s"] == pytest.approx(old["step_time_s"])
    assert document["after"]["plan"]["layers_per_stage"] == old["layers_per_stage"] != new["layers_per_stage"]
    assert document["best_plan"]["another_wins"]
    assert document["best_plan"]["gain_s"] == pytest.approx(
        document["after"]["step_time_s"] - new["step_time_s"]
    )
    assert "Another plan wins under new" in cli("compare", "old", "new", *job).out
    assert "No other plan is faster" in cli("compare", "old", "old", *job).out


def test_a_stored_candidate_gives_the_job_and_the_plan(cli, store):
    found = cli("search", "--profile", "old", *JOB_OPTIONS, "--memory-limit", "2GiB", "--json").json
    third = found["candidates"][2]
    before = cli("compare", "old", "new", "--candidate", "last:3", "--json").json["before"]
    assert (before["plan"]["strategy"], before["step_time_s"]) == (
        third["strategy"],
        pytest.approx(third["step_time_s"]),
    )
    assert "--nodes" in cli("compare", "old", "new", "--candidate", "last", "--nodes", 2, code=2).err


def test_a_plan_that_one_profile_cannot_price_is_passed_over_and_that_is_said(cli, store):
    best = cli("compare", "old", "new", *JOB_OPTIONS, "--json").json["before"]["plan"]
    samples = tuple(sample for sample in OLD.samples if sample.sharding.tp != best["tp"])
    store_profile(store, replace(OLD, samples=samples), name="partial")
    document = cli("compare", "old", "partial", *JOB_OPTIONS, "--json").json
    assert document["before"]["plan"]["tp"] != best["tp"]
    assert any("is held, not its best" in note for note in document["notes"])


def test_the_gate_judges_every_profile_against_the_first(cli, store):
    store_profile(store, slow_link(OLD, "send_recv", 2, 1.02), name="close")
    for job in ((), (*JOB_OPTIONS, *SPLIT)):
        cli("compare", "old", "close", *job, "--fail-above", "5%")
        cli("compare", "new", "old", *job, "--fail-above", "5%")
        failed = cli("compare", "old", "close", "new", *job, "--fail-above", "5%", "--json", code=1)
        assert [bool(each["regressions"]) for each in failed.json["comparisons"]] == [False, True]
        assert "FAIL: new" in failed.err


def test_noise_is_not_called_a_regression(cli, store):
    wide = noisy(OLD, 0.15, 7, 0)
    store_profile(store, wide, name="monday")
    store_profile(store, slow_block(wide, "layer", "backward_us", 1.15), name="tuesday")
    arguments = ("compare", "monday", "tuesday", *JOB_OPTIONS, *SPLIT, "--fail-above", "5%")
    document = cli(*arguments, "--json").json
    assert document["total_change_s"] > 0.05 * document["before"]["step_time_s"]
    assert document["within_spread_s"] == pytest.approx(document["total_change_s"])
    assert "it is noise" in cli(*arguments).out


def test_a_plan_that_no_longer_fits_fails_the_gate(cli, store):
    store_profile(store, slow_block(OLD, "layer", "activation_bytes", 100), name="hungry")
    outcome = cli("compare", "old", "hungry", *JOB_OPTIONS, *SPLIT, "--fail-above", "5%", code=1)
    assert "no longer fits" in outcome.err


def test_two_searches_split_into_the_profile_and_the_plan(cli, store):
    job = (*JOB_OPTIONS, "--pp", 2, "--vpp", 1, "--json")
    old, new = (cli("search", "--profile", name, *job).json for name in ("old", "new"))
    document = cli("compare", old["search_id"], new["search_id"], "--json").json
    total_s = new["candidates"][0]["step_time_s"] - old["candidates"][0]["step_time_s"]
    found = causes(document)
    assert document["total_change_s"] == pytest.approx(total_s) == sum(found.values())
    assert next(iter(found)) == ("head", "backward")
    assert {block for block, _ in found} == {"head", "change of plan"}


def ingest_run(cli, path, step_time_s, *options, micro_batch=1):
    path.write_text(
        "devices,devices_per_node,seq_len,global_batch,micro_batch,tp,pp,layers_per_stage,zero,step_time_s\n"
        f'8,2,2048,64,{micro_batch},1,2,"7,5",0,{step_time_s}\n'
    )
    cli("ingest", path, "--name", path.stem, *options)


def test_two_runs_split_into_what_their_profiles_explain_and_the_rest(cli, store, tmp_path):
    ingest_run(cli, tmp_path / "march.csv", 0.42, "--profile", "old")
    ingest_run(cli, tmp_path / "april.csv", 0.62, "--profile", "new")
    predicted = [run["predicted_step_time_s"] for run in cli("validate", "--json").json["runs"]]
    explained_s = max(predicted) - min(predicted)
    document = cli("compare", "march", "april", "--fail-above", "5%", "--json", code=1).json
    assert document["total_change_s"] == pytest.approx(0.2)
    expected = {("head", "backward"): explained_s, ("unexplained", "unexplained"): 0.2 - explained_s}
    assert causes(document) == pytest.approx(expected)


def test_runs_that_cannot_be_priced_still_show_their_arguments(cli, store, tmp_path):
    ingest_run(cli, tmp_path / "march.csv", 0.42)
    ingest_run(cli, tmp_path / "april.csv", 0.62, micro_batch=2)
    document = cli("compare", "march", "april", "--json").json
    assert document["environment"] == [{"name": "micro_batch", "before": "1", "after": "2"}]
    assert causes(document) == pytest.approx({("unexplained", "unexplained"): 0.2})
    assert any("cannot be priced" in note for note in document["notes"])


def test_a_calibration_gives_the_times_that_simulate_gives(cli, store, tmp_path):
    for name in ("one", "two", "three"):
        ingest_run(
            cli, tmp_path / f"{name}.csv", 0.5 + len(name) / 100 + ord(name[1]) / 1e4, "--profile", "old"
        )
    cli("calibrate", "--name", "ours")
    plan = (*JOB_OPTIONS, *SPLIT, "--calibration", "ours")
    after_s = cli("compare", "old", "new", *plan, "--json").json["after"]["step_time_s"]
    assert after_s == pytest.approx(simulated_s(cli, "new", *plan))
    assert after_s > 1.05 * simulated_s(cli, "new", *JOB_OPTIONS, *SPLIT)


def test_a_name_of_two_kinds_is_a_profile_unless_the_kind_is_given(cli, store):
    for name in ("old", "new"):
        cli("search", "--profile", name, *JOB_OPTIONS, "--pp", 1, "--name", name)
    assert "--kind searches" in cli("compare", "old", "new").err
    assert cli("compare", "old", "new", "--kind", "searches", "--json").json["kind"] == "searches"


def test_two_clusters_are_compared_by_their_links(cli, store, tmp_path):
    for cluster, time_us in (("north", 2e4), ("south", 4e4)):
        (tmp_path / cluster).mkdir()
        (tmp_path / cluster / "links.csv").write_text(
            f"op,ranks,nodes,bytes,time_us\nsend_recv,2,2,1e6,{time_us / 1e3}\nsend_recv,2,2,1e9,{time_us}\n"
        )
        cli("ingest", tmp_path / cluster, "--cluster", cluster)

    def ratio(kind):
        document = cli("compare", "north", "south", "--json").json
        assert document["kind"] == kind
        return {link["link"]: link["ratio"] for link in document["links"]}["send_recv inter-node"]

    assert ratio("clusters") == pytest.approx(2)
    assert "send_recv inter-node" in cli("compare", "north", "south", "--fail-above", "5%", code=1).err
    cli("compare", "south", "north", "--fail-above", "5%")
    for cluster in ("north", "south"):
        cli("search", "--profile", "old", *JOB_OPTIONS, "--cluster", cluster, "--name", cluster)
    assert ratio("searches") == pytest.approx(2)


def test_bad_input_is_explained(cli, store):
    store_profile(store, make_profile("deep", layers=24))
    cli("search", "--profile", "old", *JOB_OPTIONS, "--pp", 1, "--name", "plan")
    for arguments, message in (
        (("old",), "at least two"),
        (("old", "nwe"), "Did you mean new?"),
        (("old", "plan"), "one kind"),
        (("old", "deep", *JOB_OPTIONS), "12 layers and deep has 24"),
        (("old", "new", "--nodes", 4), "--global-batch"),
        (("plan", "plan:2", "--nodes", 4), "only for profiles"),
    ):
        assert message in cli("compare", *arguments, code=2).err


def test_a_small_change_at_one_sharding_is_named_with_its_size(cli, store):
    slowed = slow_block(OLD, "layer", "forward_us", 1.004, lambda sample: sample.sharding.tp == 2)
    store_profile(store, noisy(OLD, 1e-5, 3, 0), name="steady")
    store_profile(store, noisy(slowed, 1e-5, 3, 0), name="slowed")
    assert "+0.4% at tp 2" in " ".join(cli("compare", "steady", "slowed").out.split())
