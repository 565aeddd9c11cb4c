"""`search`, `simulate`, `show`, `rerun` and `demo`, as a user runs them."""

import json
import subprocess
import sys
from itertools import groupby, pairwise

import pytest

SMALL = ("--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 2048, "--global-batch", 64)
JOB = (*SMALL, "--nodes", 2)
AXES = ("tp", "cp", "ep", "etp", "pp", "vpp", "micro_batch", "zero", "offload")


def count(cli, view):
    return cli("sql", f"SELECT count(*) AS n FROM {view}", "--json").json[0]["n"]


def spelled(candidate):
    words = [word for axis in AXES for word in (f"--{axis.replace('_', '-')}", candidate[axis])]
    recompute = "selective" if candidate["selective"] else ",".join(map(str, candidate["recompute_layers"]))
    split = ",".join(map(str, candidate["layers_per_chunk"]))
    return [
        *words,
        "--sp" if candidate["sp"] else "--no-sp",
        "--overlap" if candidate["overlap"] else "--no-overlap",
        *(("--recompute-modules", modules) if (modules := candidate["recompute_modules"]) else ()),
        "--layers-per-stage",
        split,
        "--recompute",
        recompute,
    ]


@pytest.mark.parametrize("recompute", ["auto", "per-stage"])
def test_simulate_gives_each_candidate_the_searchs_own_figures(cli, recompute):
    job = (*JOB, "--memory-limit", "17GiB")
    found = cli("search", *job, "--recompute", recompute, "--json").json["candidates"]
    kinds = {(c["vpp"] > 1, c["selective"], any(c["recompute_layers"]), c["zero"] > 1): c for c in found}
    assert len(kinds) > 4
    for candidate in kinds.values():
        again = cli("simulate", *job, *spelled(candidate), "--json").json
        assert again["fits"] and again["launchable"]
        assert again["step_time_s"] == pytest.approx(candidate["step_time_s"], rel=1e-12)
        assert again["peak_memory_bytes"] == candidate["peak_memory_bytes"]
        assert sum(again["terms_s"].values()) == pytest.approx(again["step_time_s"])


def test_candidates_are_ranked_with_leaner_splits_and_a_pareto_front(cli):
    found = cli("search", *JOB, "--vpp", 1, "--alternatives", "all", "--tp", 2, "--json").json["candidates"]
    points = [(c["step_time_s"], c["peak_memory_bytes"]) for c in found]
    assert points == sorted(points) and [c["rank"] for c in found] == list(range(1, len(found) + 1))
    assert {c["tp"] for c in found} == {2}
    for candidate, point in zip(found, points, strict=True):
        beaten = any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points)
        assert candidate["pareto"] != beaten

    def layout(candidate):
        return [candidate[axis] for axis in (*AXES, "sp", "selective", "overlap", "recompute_modules")]

    families = [list(family) for _, family in groupby(sorted(found, key=layout), key=layout)]
    assert max(map(len, families)) == 5
    for family in families:
        assert [c["leaner"] for c in family] == list(range(len(family)))
        assert all(a["peak_memory_bytes"] > b["peak_memory_bytes"] for a, b in pairwise(family))


def test_a_search_is_stored_shown_and_run_again_to_the_same_result(cli):
    found = cli("search", *JOB, "--name", "mine", "--json").json
    assert count(cli, "candidates") == len(found["candidates"])
    assert count(cli, "rejections") == sum(found["rejections"].values())
    shown = cli("show", "mine:3", "--json").json
    assert {key: shown[key] for key in found["candidates"][2]} == found["candidates"][2]
    again = cli("rerun", "mine", "--json").json
    assert again["same_result"] and again["candidates"] == found["candidates"]
    assert again["search_id"] != found["search_id"]
    assert again["notes"] == found["notes"] and any("less a reserve" in note for note in again["notes"])


def test_the_table_fits_100_columns_and_says_that_it_is_an_estimate(cli):
    moe = ("--model", "deepseek-v3", "--device", "h100-sxm-80gb", "--seq-len", 8192, "--nodes", 128)
    outcome = cli("search", *moe, "--global-batch", 2048, "--ep", "32,64", "--vpp", 2, "--tp", 2, "--top", 40)
    lines = [line for line in outcome.out.splitlines() if not line.startswith("--")]
    assert max(map(len, lines + cli("show").out.splitlines())) <= 100
    assert "Estimated, not measured" in outcome.out


def test_when_nothing_fits_the_nearest_miss_is_real(cli):
    job = (*JOB, "--cp", 1, "--micro-batch", 1, "--tp", "2,8")
    outcome = cli("search", *job, "--memory-limit", "2GiB", "--json", code=1)
    assert outcome.json["candidates"] == [] and outcome.json["rejections"]["memory"] > 100
    assert count(cli, "searches") == 1
    advice = " ".join(outcome.json["notes"])
    assert "nearest miss" in advice
    needed_mib = int(advice.partition("--memory-limit ")[2].partition("MiB")[0])
    cli("search", *job, "--memory-limit", f"{needed_mib}MiB")
    cli("search", *job, "--memory-limit", f"{needed_mib - 2}MiB", code=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("search", *JOB, "--global-batch", 0), "--global-batch"),
        (("search", *JOB, "--global-batch", 7, "--tp", 1, "--pp", 2), "nearest global batch that works is 8"),
        (("search", *JOB, "--tp", 3), "32 attention heads"),
        (("search", *JOB, "--memory-limit", "57000"), "57000MiB"),
        (("search", *JOB, "--recompute", "some"), "per-stage"),
        (("search", *JOB, "--zero", 4), "ZeRO stage"),
        (("search", *JOB, "--imbalance", "nan"), "--imbalance"),
        (("search", *JOB, "--target", "mindspeed@9"), "2.3.0"),
        (("search", *SMALL, "--nodes", 200_000), "1,048,576"),
        (("search", *SMALL), "--nodes"),
        (("search", "--nodes", 1), "--profile"),
        (("simulate", *JOB, "--pp", 3), "does not divide 16 devices"),
        (("simulate", *JOB, "--pp", 2, "--layers-per-stage", "16,15"), "adds up to 31"),
        (("simulate", *JOB, "--pp", 2, "--vpp", 2, "--layers-per-stage", "16,16"), "one per chunk"),
        (("simulate", *JOB, "--pp", 2, "--vpp", 2, "--recompute", "3,0"), "0, 2, 4"),
        (("simulate", *JOB, "--dp", 4), "dp 16"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(cli, arguments, message):
    assert message in cli(*arguments, code=2).err
    assert count(cli, "searches") == count(cli, "profiles") == 0


def test_simulate_exits_with_0_for_a_plan_that_does_not_fit(cli):
    assert "does not fit" in cli("simulate", *JOB).out


def test_a_job_file_holds_the_options_and_the_command_line_wins(cli, tmp_path):
    job = tmp_path / "job.toml"
    text = 'model = "llama3-8b"\ndevice = "h100-sxm-80gb"\nseq-len = 2048\n'
    text += "global_batch = 64\nnodes = 4\ntp = [2, 4]\n"
    job.write_text(text)
    from_file = cli("search", "--job", job, "--nodes", 2, "--json").json
    assert from_file["candidates"] == cli("search", *JOB, "--tp", "2,4", "--json").json["candidates"]
    job.write_text(text + "micro_bach = 2\n")
    assert "micro_batch" in cli("search", "--job", job, code=2).err


def test_a_sweep_gives_scaling_days_and_cost(cli):
    rows = cli("search", *SMALL, "--nodes", "1,2,8", "--tokens", "1T", "--price", 2, "--json").json["sweep"]
    assert [row["nodes"] for row in rows] == [1, 2, 8] and count(cli, "searches") == 3
    for row in rows:
        hours = 1e12 / (64 * 2048) * row["step_time_s"] / 3600
        assert (row["days"], row["cost"]) == pytest.approx((hours / 24, hours * 8 * row["nodes"] * 2))
        assert row["scaling_efficiency"] == pytest.approx(
            rows[0]["step_time_s"] / row["step_time_s"] / row["nodes"]
        )


def test_a_script_is_compared_with_the_best_plan_term_by_term(cli, tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(
        "TP=8\ntorchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 "
        "--num-attention-heads 32 --vocab-size 32000 --seq-length 2048 --bf16 --micro-batch-size 1 "
        "--global-batch-size 64 --tensor-model-parallel-size $TP --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 1\n"
    )
    given = ("--script", script, "--device", "h100-sxm-80gb", "--json")
    found = cli("search", *given).json
    assert (found["current"]["tp"], found["current"]["recompute"]) == (8, "full")
    assert found["current"]["step_time_s"] == pytest.approx(cli("simulate", *given).json["step_time_s"])
    assert sum(term["best_s"] - term["current_s"] for term in found["gap"]["terms"]) == pytest.approx(
        found["gap"]["change_s"]
    )
    assert found["gap"]["change_s"] < 0
    changed = cli("simulate", *given, "--nodes", 4, "--tp", 2).json
    assert (changed["dp"], changed["recompute"]) == (16, "full")


def test_real_profiles_are_searched(cli, data):
    cli("ingest", data / "aceso", data / "native" / "opt350m-gh200")
    found = cli(
        "search",
        "--profile",
        "gpt_13B",
        "--nodes",
        4,
        "--global-batch",
        1024,
        "--memory-limit",
        "28000MiB",
        "--json",
    ).json
    assert all(
        c["peak_memory_bytes"] <= 28000 * 2**20 and c["block_label"] == "measured"
        for c in found["candidates"]
    )
    opt = ("search", "--profile", "opt350m-gh200", "--nodes", 2, "--global-batch", 96, "--json")
    labels = {c["micro_batch"]: c["block_label"] for c in cli(*opt, "--vpp", 1).json["candidates"]}
    assert (labels[2], labels[3]) == ("measured", "interpolated")
    assert "--extrapolate" in cli(*opt, "--seq-len", 4096, code=2).err
    assert (
        cli(*opt, "--seq-len", 4096, "--extrapolate").json["candidates"][0]["block_label"] == "extrapolated"
    )
    assert "gpt_13B" in cli("search", "--profile", "gpt13b", "--nodes", 1, "--global-batch", 8, code=2).err


def test_the_awkward_moe_profile_is_planned_with_its_caveats(cli, data):
    cli("ingest", data / "tinker" / "moe-awkward", "--layers", 32)
    found = cli("search", "--profile", "moe-awkward", "--nodes", 4, "--global-batch", 256, "--json").json
    assert any(c["ep"] > 1 and c["zero"] == 1 for c in found["candidates"])
    assert (
        all((c["tp"], c["micro_batch"]) != (1, 8) for c in found["candidates"])
        and found["rejections"]["profile_oom"]
    )
    assert found["candidates"][0]["link_label"] == "estimated"
    assert any("No inter-node link" in note for note in found["notes"])


def test_a_clusters_measured_links_replace_assumed_ones(cli, data):
    cli("ingest", data / "nccl-tests" / "h100_10x8_five_collectives.log", "--cluster", "ours")
    plan = ("simulate", *SMALL, "--nodes", 10, "--global-batch", 80, "--json")
    assumed, measured = cli(*plan).json, cli(*plan, "--cluster", "ours").json
    assert "measured inter-node links of ours" in " ".join(measured["notes"])
    assert "inter-node link is assumed" not in " ".join(measured["notes"])
    # The file has 6149 us for 1 GiB, and more for each byte of smaller buffers.
    gib = measured["stages"][0]["gradient_bytes"] / 2**30
    assert 0.85 < measured["gradient_sync_s"] / (gib * 6149e-6) < 1.5
    assert measured["gradient_sync_s"] != assumed["gradient_sync_s"]


def test_the_demo_ends_by_naming_the_planted_slowdown(cli):
    first = cli("demo", "--json").json["comparison"]["contributions"][0]
    assert (first["block"], first["term"]) == ("layer", "backward")
    assert "Try next" in cli("demo").out and count(cli, "profiles") == 2


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "duckdb", "polars", "rich"}),
        (["search", *JOB], {"torch", "transformers", "mlflow", "pandas", "scipy"}),
    ],
)
def test_heavy_libraries_load_only_where_they_are_needed(arguments, unwanted):
    program = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
    program += "from pipeline.commands.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    assert not unwanted & set(json.loads(done.stdout.splitlines()[-1]))


def test_a_near_miss_is_not_said_to_need_exactly_the_limit(cli):
    job = "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 1 --global-batch 8"
    layout = "--tp 8 --sp --cp 1 --pp 1 --micro-batch 1 --zero 1 --recompute none"
    options = f"{job} {layout}".split()
    needed = cli("simulate", *options, "--json").json["peak_memory_bytes"]
    cli("search", *options, "--no-overlap", "--memory-limit", f"{needed // 2**20}MiB", code=1)
    [row] = cli("sql", "--named", "rejection_reasons", "--json").json
    assert row["example"] == f"needs more than the limit of {needed // 2**20 / 1024:.1f} GiB"
