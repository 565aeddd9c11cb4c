"""Plans, the one-file worker's text, and the parts of the worker that need no processes."""

import ast
import collections
import json
import sys

import pytest

from pipeline.profiler.arguments import megatron_options, mindspeed_arguments
from pipeline.profiler.worker import team
from pipeline.profiler.worker.folder import block_results
from pipeline.profiler.worker.hardware import is_out_of_memory
from pipeline.profiler.worker.journal import Journal
from pipeline.profiler.worker.links import plan_transfers, tile_ranks
from pipeline.profiler.worker.plan import Point, SweepError, plan_from_json
from pipeline.workflows.catalog import find_model

LLAMA = ["--model", "llama3-8b", "--seq-len", 4096]


def written_worker(cli, tmp_path, *options):
    cli("profile", *options, "--write-worker", tmp_path / "worker.py")
    tree = ast.parse((tmp_path / "worker.py").read_text(), feature_version=(3, 8))
    values = next(node.value for node in tree.body if isinstance(node, ast.Assign))
    return tree, plan_from_json(ast.literal_eval(values))


def test_the_one_file_needs_only_python_3_8_torch_and_the_framework(cli, tmp_path):
    tree, _ = written_worker(cli, tmp_path, *LLAMA)
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    outside = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert outside == {"torch", "megatron", "transformers"}
    names = collections.Counter()
    for node in tree.body:
        names.update([node.name] if hasattr(node, "name") else [t.id for t in getattr(node, "targets", [])])
    assert [name for name, count in names.items() if count > 1] == []


def test_a_users_text_stays_text_in_the_worker(cli, tmp_path):
    text = "\"\"\"'''\n训练 \\"
    _, plan = written_worker(cli, tmp_path, *LLAMA, "--name", text, "--tag", f"why={text}")
    assert (plan.info["name"], plan.info["tags"]) == (text, {"why": text})


def test_the_default_sweep_has_the_legal_settings(cli, tmp_path):
    _, plan = written_worker(cli, tmp_path, "--model", "mixtral-8x7b", "--seq-len", "2048,4096")
    experts = [point for point in plan.points() if point.block == "moe_layer"]
    assert {point.ep for point in experts} == {1, 2, 4, 8}
    assert all(point.sp == (point.tp > 1) for point in experts)
    assert {(point.ep, point.etp == point.tp) for point in plan.points() if point.block == "head"} == {
        (1, True)
    }
    assert {(point.seq_len, point.micro_batch) for point in experts} == {
        (s, b) for s in (2048, 4096) for b in (1, 2, 4)
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "one of --model and --script"),
        (["--model", "llama3-8b"], "--seq-len 4096"),
        ([*LLAMA, "--tp", 3], "does not divide the 32 attention heads"),
        ([*LLAMA, "--ep", 2], "needs experts"),
        ([*LLAMA, "--micro-batch", "1,0"], "--micro-batch"),
        ([*LLAMA, "--repeats", 0], "--repeats"),
        ([*LLAMA, "--dtype", "int4"], "fp32, bf16, fp16"),
        ([*LLAMA, "--framework", "jax"], "Known: torch, megatron, mindspeed"),
        ([*LLAMA, "--tp", 4, "--devices", 2], "needs 4 devices"),
        ([*LLAMA, "--cp", 2, "--tp", 1], "no context parallelism"),
        ([*LLAMA, "--framework", "mindspeed", "--framework-path", "nowhere"], "has no pretrain_gpt.py"),
        (
            ["--model", "deepseek-v3", "--seq-len", 64, "--framework", "megatron", "--trace-only"],
            "Transformer Engine",
        ),
    ],
)
def test_bad_options_are_refused_before_any_worker_starts(cli, home, options, message):
    assert message in cli("profile", *options, code=2).err
    assert not (home / "sweeps").exists()


def test_files_of_others_are_not_overwritten(cli, tmp_path):
    (tmp_path / "profile.json").write_text("mine")
    assert (
        "not a Stagewise worker"
        in cli("profile", *LLAMA, "--write-worker", tmp_path / "profile.json", code=2).err
    )
    assert "another profile" in cli("profile", *LLAMA, "--output", tmp_path, code=1).err
    assert (tmp_path / "profile.json").read_text() == "mine"


def test_a_scripts_arguments_lose_the_plan_and_the_checkpoints():
    words = (
        "--num-layers 4 --tensor-model-parallel-size=8 --load in --save out --save-interval 9 --fp16 "
        "--sequence-parallel --data-path 0.5 a 0.5 b --recompute-method block "
        "--max-position-embeddings 1024 --use-flash-attn"
    )
    kept = mindspeed_arguments(find_model("llama3-8b"), words.split(), 4096, "bf16", None)
    assert (
        " ".join(kept)
        == "--num-layers 4 --data-path 0.5 a 0.5 b --max-position-embeddings 4096 --use-flash-attn --bf16"
    )
    options = megatron_options(["--transformer-impl", "local", "--moe-grouped-gemm", "--no-rope-fusion"])
    assert options["transformer_impl"] == "local"
    assert (options["config"]["moe_grouped_gemm"], options["config"]["apply_rope_fusion"]) == (True, False)


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 8), (2, 1), (3, 6), (8, 8)])
def test_link_groups_are_disjoint_and_sit_where_they_say(nodes, per_node):
    transfers = plan_transfers(nodes * per_node, per_node, "cuda", None)
    assert {one.nodes > 1 for one in transfers if one.op == "send_recv"} == {nodes > 1, per_node == 1}
    assert all(one.bytes % (4 * one.ranks) == 0 for one in transfers)
    for ranks, span in {(one.ranks, one.nodes) for one in transfers}:
        tiles = tile_ranks(nodes * per_node, per_node, ranks, span)
        assert len({rank for tile in tiles for rank in tile}) == len(tiles) * ranks > 0
        assert {len({rank // per_node for rank in tile}) for tile in tiles} == {span}


def test_a_journal_survives_a_torn_line_and_refuses_another_plan(tmp_path):
    layer, head = (Point(block, 1, False, 1, 1, 1, 1, 8) for block in ("layer", "head"))
    journal = Journal(tmp_path)
    with journal.opened("one"):
        journal.append({"task": layer, "status": "ok", "sizes": {"workspace_bytes": 1, "held_bytes": 10}})
    with journal.path.open("a") as file:
        file.write(json.dumps({"task": head, "status": "ok"})[:-9])
    journal = Journal(tmp_path)
    with journal.opened("one"):
        assert list(journal.results) == [layer]
        journal.append({"task": head, "status": "ok", "sizes": {"workspace_bytes": 5, "held_bytes": 0}})
        journal.refresh()
    # The layer's scratch buffer is still there when the head runs.
    assert [one["sizes"]["workspace_bytes"] for one in block_results(journal).values()] == [11, 15]
    with pytest.raises(SweepError, match="another model"), Journal(tmp_path).opened("two"):
        pass


def test_slurms_variables_give_the_team(monkeypatch):
    slurm = {
        "STEP_ID": 0,
        "NTASKS": 16,
        "NNODES": 2,
        "PROCID": 11,
        "LOCALID": 3,
        "JOB_ID": 123456,
        "STEP_NODELIST": "n[1-2]",
    }
    monkeypatch.setattr(team.os, "environ", {f"SLURM_{name}": str(value) for name, value in slurm.items()})
    monkeypatch.setattr(team.subprocess, "check_output", lambda command, text: "n1\nn2\n")

    def rendezvous(url, timeout):
        yield (
            team.torch.distributed.HashStore(),
            int(team.os.environ["RANK"]),
            int(team.os.environ["WORLD_SIZE"]),
        )

    monkeypatch.setattr(team.torch.distributed, "rendezvous", rendezvous)
    found = team.launched_team("cuda")
    assert (found.ranks, found.per_node, found.own, found.host) == (16, 8, (11,), "n1")


def test_each_devices_words_for_full_memory():
    for text in ("CUDA out of memory. Tried to", "NPU out of memory. Tried to", "CUBLAS_STATUS_ALLOC_FAILED"):
        assert is_out_of_memory(RuntimeError(text))
    assert not is_out_of_memory(RuntimeError("an illegal memory access was encountered"))
