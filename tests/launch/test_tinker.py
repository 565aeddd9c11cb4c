"""`stagewise tinker`: Tinker's flags in, Tinker's folder out."""

import csv
import json
import re
from types import SimpleNamespace

import pytest

from pipeline.workflows.script import read_script
from pipeline.workflows.tinker_options import tinker_options
from tests.launch.plans import SCRIPTS, run_bash

COLUMNS = "tp sp ep mbs dp pp recompute dist_opt num_layers_list time_costs mem_costs time_cost mem_cost"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A made-up Tinker profile of 32 layers, in the working directory's profiled_data."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "profiled_data" / "toy"
    path.mkdir(parents=True)
    rows = ["config,block_name,forward-compute,backward_compute,input_size,output_size,weights,activations,"]
    rows[0] += "fwd_reserved,bwd_reserved"
    blocks = {"embedding": 0.1, "transformer_block": 1, "final_norm": 0.01, "post_process": 3}
    for tp, sp, mbs in [(1, 0, 1), (1, 0, 2), (2, 1, 1), (2, 1, 2)]:
        for block, size in blocks.items():
            share = size * mbs / tp
            costs = [
                8000 * share,
                16000 * share,
                32 * mbs,
                32 * mbs,
                400 * min(size, 1) / tp,
                600 * share,
                0,
                50,
            ]
            rows.append(",".join(map(str, [f"toy_7b_tp{tp}_sp{sp}_ep1_mbs{mbs}_algo0", block, *costs])))
    (path / "profiled_data.csv").write_text("\n".join(rows))
    (path / "p2p_intra_node.csv").write_text("1,16,256\n4,14,20\n")
    (path / "model_info_seq4096.json").write_text('{"seq_length": 4096, "bf16": true, "num_layers": 32}')
    task = {
        "version_profiler": "TinkerProfiler-1.3.3",
        "version": "2.0.0",
        "model_name": "toy",
        "model_size": "7b",
    }
    (path / "VERSION_1.json").write_text(json.dumps(task))
    return path


def results(output):
    (run,) = output.iterdir()
    with (run / "results.csv").open() as file:
        return run, list(csv.DictReader(file))


@pytest.mark.parametrize("script", [(), ("-shs", SCRIPTS / "strings.sh")])
def test_a_search_writes_tinkers_folder(cli, folder, tmp_path, script):
    cli(
        "tinker",
        "-m",
        "search",
        "-profiled",
        "toy",
        "-gbs",
        64,
        "-nodes",
        1,
        "-cpus",
        5,
        "-mem",
        40000,
        *script,
    )
    run, rows = results(tmp_path / "results")
    assert re.fullmatch(r"toy-7b-gbs64-40000-1nodes8npus-\d{4}(-\d\d){5}", run.name)
    assert "Best" in (run / f"{run.name}.log").read_text()
    assert list(rows[0])[:14] == [*COLUMNS.split(), "tokens_per_npu_per_sec"]
    assert len(list((run / "configs").iterdir())) == 10

    ours = cli(
        "search",
        "--profile",
        "toy",
        "--global-batch",
        64,
        "--nodes",
        1,
        "--memory-limit",
        "40000MiB",
        *(("--script", script[1], "--no-overlap") if script else ()),
        "--json",
    )
    best = ours.json["candidates"][0]
    assert float(rows[0]["time_cost"]) == pytest.approx(best["step_time_s"] * 1e3, abs=1e-3)
    assert float(rows[0]["mem_cost"]) == pytest.approx(best["peak_memory_bytes"] / 2**20 / 1000, abs=1e-3)
    for rank, row in enumerate(rows[:10], 1):
        assert sum(json.loads(row["num_layers_list"])) == 32
        assert len(json.loads(row["time_costs"])) == len(json.loads(row["mem_costs"])) == int(row["pp"])
        (path,) = run.glob(f"configs/toy-7b-rank{rank}_*.sh")
        words, _ = run_bash(path, tmp_path, "pretrain_gpt.py")
        assert words[words.index("--pipeline-model-parallel-size") + 1] == row["pp"]
        assert ("--recompute-granularity" in words) == (row["recompute"] == "1")
        assert not script or list(read_script(path).strategy.layers_per_stage) == json.loads(
            row["num_layers_list"]
        )


def test_flags_win_over_the_config_file_and_null_is_unset(cli, folder, tmp_path):
    job = {"profiled_data_path": str(folder), "global_batch_size": 64, "num_nodes": 1, "num_npus_per_node": 8}
    plan = {"num_layers": None, "simu_tp": 2, "simu_sp": 1, "simu_pp": 2, "dist_opt": 1, "recompute": 1}
    config = {
        "profile": {"model_name": "example", "prof_tp": None},
        "search": job | {"global_batch_size": 32, "memory_limit": None},
        "simulate": job | plan | {"num_layer_list": "17,15", "micro_batch_size": None},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = cli(
        "tinker", "--mode", "simulate", "--config_path", "config.json", "--dist_opt", 0, "-d", "--json"
    )
    ours = cli(
        *("simulate", "--profile", "toy", "--nodes", 1, "--global-batch", 64, "--tp", 2, "--sp", "--pp", 2),
        *("--zero", 0, "--layers-per-stage", "17,15", "--recompute", "full", "--json"),
    )
    assert theirs.json["step_time_s"] == ours.json["step_time_s"]
    assert theirs.json["strategy"] == ours.json["strategy"]
    assert cli("tinker", "--mode", "search", "-config", "config.json", "--json").json["global_batch"] == 32


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, ("-m", "search", "-nodes", 1), "needs --global_batch_size"),
        ({}, ("-m", "plan"), "--mode is 'plan'"),
        ({"search": {"num_node": 1}}, ("-m", "search"), "Did you mean num_nodes"),
        ({"search": {"num_nodes": 0}}, ("-m", "search"), "config.json: num_nodes is 0"),
        ({"num_nodes": 1}, ("-m", "search"), "is no section"),
        (
            {},
            ("-m", "simulate", "-gbs", 8, "-nodes", 1, "--num_layer_list", "16,15"),
            "--num_layer_list adds up to 31",
        ),
        ({}, ("-m", "search", "-gbs", 8, "-nodes", 1, "-shs", "absent.sh"), "absent.sh does not exist"),
        ({}, ("-gbs", 8, "-nodes", 1), "--mode all needs --pretrain_script_path"),
    ],
)
def test_bad_input_is_refused_in_tinkers_words(cli, folder, tmp_path, config, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in cli("tinker", "-profiled", folder, "-config", "config.json", *flags, code=2).err
    assert not (tmp_path / "results").exists()


def test_when_nothing_fits_the_log_says_why(cli, folder, tmp_path):
    cli("tinker", "-m", "search", "-profiled", folder, "-gbs", 64, "-nodes", 1, "-mem", 100, code=1)
    run, rows = results(tmp_path / "results")
    assert rows == []
    assert "GiB" in (run / f"{run.name}.log").read_text()


def test_profile_flags_become_a_profile_request():
    flags = {"model_name": "qwen", "model_size": "7b", "pretrain_script_path": "t.sh", "version": "1.0.RC3"}
    flags |= {"prof_tp": "1,4", "prof_sp": "1", "max_mbs": 5, "task_id": "a/b", "is_full_tune": "False"}
    request = tinker_options(flags, None).profile_request({})
    assert (request.tp, request.sp, request.micro_batches) == ((1, 4), (True,), (1, 2, 4))
    assert (request.framework, request.framework_version, request.full_tune) == ("mindspeed", "1.2", False)
    assert str(request.output) == "profiled_data/profiled-data-qwen-7b-a_b"


def test_mode_all_searches_what_it_profiled_and_rewrites_that_script(cli, folder, tmp_path, monkeypatch):
    """Measuring needs an Ascend device, so a stored profile stands in for it."""
    stored = cli("ingest", folder, "--json").json["items"][0]["id"]
    monkeypatch.setattr(
        "pipeline.workflows.profile.run_profile", lambda *_: SimpleNamespace(profile_id=stored)
    )
    found = cli("tinker", "-sh", SCRIPTS / "strings.sh", "-gbs", 64, "-nodes", 1, "--json").json
    assert found["profile_id"] == stored
    assert "DATA_PATH" in next((tmp_path / found["folder"] / "configs").iterdir()).read_text()
