"""`stagewise export`, from a real search."""

import json
import shlex

import pytest

from tests.launch.plans import SCRIPTS, run_bash

PINS = ("--tp", 4, "--pp", 2, "--vpp", 1, "--cp", 1, "--micro-batch", 1, "--zero", 1)


@pytest.fixture
def script(cli, tmp_path):
    """A script whose job was searched, on twice its nodes."""
    path = tmp_path / "my train.sh"
    path.write_text((SCRIPTS / "arrays.sh").read_text())
    cli("search", "--script", path, "--device", "h100-sxm-80gb", "--nodes", 4, *PINS)
    return path


def test_stdout_holds_only_the_flags_and_json_the_same_ones(cli, script, tmp_path):
    plain, document = cli("export", "last"), cli("export", "last:1", "--json").json
    assert shlex.split(plain.out) == document["flags"]
    assert document["flags"][:4] == [
        "--tensor-model-parallel-size",
        "4",
        "--pipeline-model-parallel-size",
        "2",
    ]
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in plain.err
    assert (document["nodes"], document["environment"]) == (4, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    cli("export", "last", "-o", tmp_path / "new" / "flags.txt")
    cli("export", "last", "-o", tmp_path / "plan.json")
    assert (tmp_path / "new" / "flags.txt").read_text() == plain.out
    assert json.loads((tmp_path / "plan.json").read_text())["flags"] == document["flags"]


def test_the_rewritten_script_is_priced_as_the_candidate(cli, script, tmp_path):
    original, new = script.read_bytes(), tmp_path / "new.sh"
    script.chmod(0o700)
    shown = cli("export", "last:2", "--script", script, "-o", new)
    assert {'-: "${NUM_NODES:=2}"', '+: "${NUM_NODES:=4}"'} <= set(shown.out.splitlines())
    assert "--nnodes=4" in run_bash(new, tmp_path)[0]
    assert (script.read_bytes(), new.stat().st_mode & 0o777) == (original, 0o700)
    again = cli("simulate", "--script", new, "--device", "h100-sxm-80gb", "--json").json
    assert again["step_time_s"] == pytest.approx(cli("export", "last:2", "--json").json["step_time_s"])


def test_without_a_name_each_export_is_a_new_file(cli, script):
    names = {cli("export", "last", "--script", script, "--json").json["output"] for _ in range(2)}
    assert len(names - {str(script)}) == 2


@pytest.mark.parametrize("way", ["same", "detour", "symlink_to", "hardlink_to"])
def test_the_original_is_never_overwritten(cli, script, tmp_path, way):
    original = script.read_bytes()
    output = {"same": script, "detour": tmp_path / "absent" / ".." / script.name}.get(
        way, tmp_path / "link.sh"
    )
    if way.endswith("link_to"):
        getattr(output, way)(script)
    assert "never overwritten" in cli("export", "last", "--script", script, "-o", output, code=2).err
    assert script.read_bytes() == original


def test_a_refused_script_leaves_no_file(cli, script, tmp_path):
    script.write_text("LAYERS=$(cat layers)\ntorchrun t.py --num-layers $LAYERS\n")
    refused = cli("export", "last", "--script", script, "-o", tmp_path / "new.sh", code=2)
    assert "line 1" in refused.err
    assert "--set LAYERS=VALUE" in refused.err
    assert not (tmp_path / "new.sh").exists()
    cli("export", "last", "--script", script, "-o", tmp_path / "new.sh", "--set", "LAYERS=32")


@pytest.mark.parametrize(("encoding", "newline"), [("gbk", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_encoding_and_line_ends_are_kept(cli, script, tmp_path, encoding, newline):
    cli("export", "last", "--script", SCRIPTS / "strings.sh", "-o", tmp_path / "clean.sh")
    script.write_bytes((SCRIPTS / "strings.sh").read_text().replace("\n", newline).encode(encoding))
    cli("export", "last", "--script", script, "-o", tmp_path / "new.sh")
    expected = (tmp_path / "clean.sh").read_text().replace("\n", newline).encode(encoding)
    assert (tmp_path / "new.sh").read_bytes() == expected


def test_a_script_for_another_job_is_warned_of(cli, script):
    text = script.read_text().replace("--seq-length 4096", "--seq-length 8192").replace("--bf16", "--fp16")
    script.write_text(text.replace("heads 32", "heads 2").replace("size 32 32", "size 2 2"))
    warnings = " ".join(cli("export", "last", "--script", script, "--json").json["notes"])
    for text in ("--seq-length 4096", "trains in fp16", "the 2 attention heads", "--rampup-batch-size"):
        assert text in warnings


def test_another_target_is_taken_only_if_it_can_launch_the_plan(cli):
    job = ("--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 4096, "--global-batch", 60)
    cli("search", *job, "--nodes", 3, "--tp", 8, "--pp", 3, "--vpp", 1, "--no-overlap")
    assert "--num-layer-list" in cli("export", "last", "--target", "mindspeed@2.0.0").out
    assert "no flags for the split" in cli("export", "last", "--target", "megatron@0.8", code=2).err


def test_experts_across_nodes_name_their_tp_and_the_dispatcher_that_was_assumed(cli):
    job = ("--model", "qwen3-30b-a3b", "--device", "h100-sxm-80gb", "--seq-len", 4096, "--global-batch", 64)
    cli("search", *job, "--nodes", 4, "--tp", 1, "--pp", 1, "--ep", 32)
    shown = cli("export", "last")
    assert "--expert-model-parallel-size 32 --expert-tensor-parallel-size 1" in shown.out
    assert "--moe-token-dispatcher-type" in shown.out and "--moe-grouped-gemm" in shown.out


def test_a_per_stage_plan_is_exported_as_a_launcher(cli, script, tmp_path):
    job = ("--script", script, "--device", "h100-sxm-80gb", "--memory-limit", "30GiB")
    found = cli("search", *job, "--tp", 1, "--pp", 4, "--vpp", 1, "--recompute", "per-stage", "--json").json
    best = next(candidate for candidate in found["candidates"] if "," in candidate["recompute"])
    cli("export", f"last:{best['rank']}", "-o", tmp_path / "launch.sh")
    words, _ = run_bash("launch.sh", tmp_path, "train.py")
    at = words.index("train.py")
    assert words[at - 2 : at] == [str(tmp_path / "stagewise_per_stage.py"), best["recompute"]]
    assert (tmp_path / "stagewise_per_stage.py").is_file()


@pytest.mark.parametrize("command", ["export", "report"])
def test_a_script_named_as_the_output_by_mistake_is_kept(cli, script, command):
    before = script.read_bytes()
    assert "exists" in cli(command, "last", "-o", script, code=2).err
    assert script.read_bytes() == before


def test_another_file_is_replaced_only_by_force(cli, script, tmp_path):
    other = tmp_path / "other.sh"
    other.write_text("mine")
    arguments = ("export", "last", "--script", script, "-o", other)
    assert "--force" in cli(*arguments, code=2).err and other.read_text() == "mine"
    cli(*arguments, "--force")
    assert "--nnodes=4" in run_bash(other, tmp_path)[0]
    cli(*arguments)
    cli("export", "last", "--script", script, "-o", script, "--force", code=2)


@pytest.mark.parametrize(("fallback", "after"), [(2, 4), (1, 1)])
def test_the_node_count_outside_slurm_follows_if_it_was_the_jobs(cli, script, tmp_path, fallback, after):
    lines = f"#SBATCH --nodes=2\nNUM_NODES=${{SLURM_NNODES:-{fallback}}}"
    script.write_text(script.read_text().replace(': "${NUM_NODES:=2}"', lines))
    cli("export", "last", "--script", script, "-o", new := tmp_path / "new.sh")
    assert "#SBATCH --nodes=4" in new.read_text()
    assert f"--nnodes={after}" in run_bash(new, tmp_path)[0]


def test_a_scripts_fused_loss_is_priced(cli, script):
    def memory(*options):
        job = ("--script", script, "--device", "h100-sxm-80gb", "--pp", 1, "--json")
        return cli("simulate", *job, *options).json["peak_memory_bytes"]

    plain, fused = memory(), memory("--fused-cross-entropy")
    flags = "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te --num-layers"
    script.write_text(script.read_text().replace("--num-layers ", flags + " "))
    assert memory() == fused < plain == memory("--no-fused-cross-entropy")


def test_another_model_beside_a_script_takes_its_plan_but_not_its_split(cli, script):
    found = cli(
        "simulate", "--script", script, "--device", "h100-sxm-80gb", "--model", "llama3-70b", "--json"
    )
    assert sum(found.json["layers_per_stage"]) == 80
    assert any("--model has 80 layers" in note for note in found.json["notes"])
