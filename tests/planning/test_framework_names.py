"""A framework's name has one meaning, wherever it is written."""

import duckdb
import pytest

from pipeline.frameworks.registry import framework_of
from pipeline.store.sql_files import sql_files
from tests.accuracy.tables import write_runs


@pytest.mark.parametrize(
    ("name", "version", "meant"),
    [
        ("Megatron-LM", None, "megatron-core"),
        ("megatron_lm", "core_r0.4.0", "megatron-core"),
        ("Megatron-LM", "25.04", "megatron-core"),
        ("Megatron-LM", "v3.0.2", "megatron-legacy"),
        ("megatron", "23.06", "megatron-legacy"),
        ("Megatron-LM v2.5", None, "megatron-legacy"),
        ("megatron-legacy", None, "megatron-legacy"),
        ("nemo", "2.0", "megatron-bridge"),
        ("Megatron-DeepSpeed", "2.4", "megatron-deepspeed"),
    ],
)
def test_the_version_decides_and_unstated_means_current(name, version, meant):
    assert framework_of(name, version).name == meant


def test_a_row_and_a_target_of_one_name_have_one_price(cli, tmp_path):
    rows = [{"framework": name, "tp": 2, "step_time_s": 2} for name in ("Megatron-LM", "megatron-legacy")]
    current, legacy = cli("validate", write_runs(tmp_path / "runs.csv", rows), "--json").json["runs"]
    job = (
        "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 2 --global-batch 64 --tp 2 --zero 1"
    )
    simulated = cli("simulate", *job.split(), "--target", "Megatron-LM", "--json").json
    assert current["predicted_step_time_s"] == pytest.approx(simulated["step_time_s"])
    assert legacy["predicted_step_time_s"] != pytest.approx(simulated["step_time_s"], rel=0.02)


def test_runs_stored_under_the_old_meaning_keep_it():
    connection = duckdb.connect()
    connection.execute("""
        CREATE SCHEMA raw;
        CREATE TABLE raw.measured_runs AS FROM (VALUES
            ('Megatron-LM', NULL, MAP {}, 'megatron-legacy'),
            ('megatron-lm', NULL, MAP {'use_legacy_models': 'True', 'expert_tensor_parallel_size': '1'},
                'megatron-legacy'),
            ('megatron-lm', NULL, MAP {'expert_tensor_parallel_size': '1'}, 'megatron-lm'),
            ('megatron-lm', '0.12', MAP {}, 'megatron-lm'),
            ('nanotron', NULL, MAP {}, 'nanotron')
        ) AS runs(framework, framework_version, arguments, meant)
    """)
    connection.execute(next(f for f in sql_files("migrations") if "megatron_legacy" in f.name).read_text())
    assert connection.execute("FROM raw.measured_runs WHERE framework != meant").fetchall() == []
