"""Small native folders, as a user's own harness writes them, checked against arithmetic."""

import json

import pytest

COLUMNS = "block,tp,micro_batch,seq_len,forward_us,backward_us,output_bytes,weight_bytes,activation_bytes"
TEXT = (("embedding", "embedding", 1), ("layer", "layer", 8), ("head", "head", 1))
TOWER = (("vit", "vision_layer", 4), ("projector", "projector", 1))
JOB = ("--profile", "mine", "--nodes", 1, "--global-batch", 32)


def row(block, tp=1, micro_batch=1, seq_len=1024, forward_us=1000, more=""):
    return f"{block},{tp},{micro_batch},{seq_len},{forward_us},{2 * forward_us},1048576,2e8,1e8{more}"


def words(text):
    return " ".join(text.split())


@pytest.fixture
def ingest(cli, tmp_path):
    def write(blocks, rows, more_columns=""):
        folder = tmp_path / "mine"
        folder.mkdir()
        listed = [{"name": name, "role": role, "count": count} for name, role, count in blocks]
        info = {"format": 1, "name": "mine", "model": "toy", "blocks": listed, "dtype": "bf16"}
        (folder / "profile.json").write_text(
            json.dumps({**info, "device": "toy", "device_memory_bytes": 80 * 2**30})
        )
        (folder / "blocks.csv").write_text("\n".join([COLUMNS + more_columns, *rows]))
        (folder / "links.csv").write_text("op,ranks,nodes,bytes,time_us\nsend_recv,2,1,1048576,10\n")
        cli("ingest", folder)

    return write


@pytest.mark.parametrize("patches", [(256,), (1024,), (128, 256)])
def test_a_vision_tower_has_its_own_token_axis(cli, ingest, patches):
    tower = [row(name, seq_len=at, forward_us=at) for name, _, _ in TOWER for at in patches]
    ingest((*TOWER, *TEXT), [*tower, *(row(name) for name, _, _ in TEXT)])
    assert cli("search", *JOB, "--json").json["seq_len"] == 1024
    for seq_len in (1024, 2048):
        found = cli("simulate", *JOB, "--seq-len", seq_len, "--extrapolate", "--json").json
        forward_us = 5 * max(patches) + 10 * 1000 * seq_len / 1024
        assert found["stages"][0]["forward_s"] == pytest.approx(forward_us * 1e-6)
    assert f"vit at {max(patches)}" in " ".join(found["notes"])
    assert "vision tower trained on the first stage" in words(cli("export", "last").err)


def test_simulate_starts_from_the_least_sizes_that_the_profile_has(cli, ingest):
    ingest(TEXT, [row(name, tp, size) for name, _, _ in TEXT for tp in (4, 8) for size in (2, 4)])
    found = cli("simulate", *JOB, "--json").json
    assert (found["tp"], found["micro_batch"], found["dp"]) == (4, 2, 2)
    assert found["pipeline_time_s"] == pytest.approx(8 * 10 * 3000e-6)
    for command in ("simulate", "search"):
        refusal = words(cli(command, *JOB, "--tp", 2, code=2).err)
        assert "samples at tp 4,8; micro-batch 2,4; sequence 1024" in refusal


def test_a_refusal_names_its_cause_and_not_a_failed_point_beside_it(cli, ingest):
    rows = [row(name, micro_batch=1, more=",ok") for name, _, _ in TEXT]
    ingest(TEXT, [*rows, row("layer", micro_batch=2, more=",oom")], ",status")
    refusal = cli("search", *JOB, "--pp", 3, code=2).err
    assert "pp 3 does not divide 8 devices" in refusal and "failed when profiled" not in refusal
    assert "failed when profiled" in words(cli("search", *JOB, "--micro-batch", 2, code=2).err)


def test_a_sweep_keeps_the_warnings_that_only_some_sizes_have(cli, ingest):
    ingest(TEXT, [row(name) for name, _, _ in TEXT])
    said = words(cli("search", *JOB, "--nodes", "1,2,4", "--vpp", 1).err)
    assert said.count("No inter-node link is known") == 1
    assert "is assumed (--nodes 2,4)" in said


def test_a_win_for_fsdp_is_set_beside_the_best_plan_without_it(cli, ingest):
    ingest(TEXT, [row(name) for name, _, _ in TEXT])
    # With one micro-batch, ZeRO 2 moves what ZeRO 1 does, and overlaps it.
    job = (*JOB, "--global-batch", 8, "--pp", 1, "--no-overlap", "--json")
    found = cli("search", *job).json
    best, notes = found["candidates"][0], " ".join(found["notes"])
    plain = cli("search", *job, "--zero", "0,1").json["candidates"][0]
    assert best["zero"] > 1
    assert f"{plain['strategy']}: {plain['step_time_s'] / best['step_time_s'] - 1:.1%} slower" in notes


def test_leaner_splits_do_not_crowd_other_layouts_out_of_the_table(cli, ingest):
    ingest(TEXT, [row(name) for name, _, _ in TEXT])
    found = cli("search", *JOB, "--json").json["candidates"]
    assert any(candidate["leaner"] for candidate in found[:10])

    def ranks(top):
        table = cli("search", *JOB, "--top", top).out.split("\n\n")[1]
        return [int(line.split()[0]) for line in table.splitlines()[2:] if line[:4].strip()]

    assert ranks(10) == [candidate["rank"] for candidate in found if not candidate["leaner"]][:10]
    assert ranks(len(found)) == [candidate["rank"] for candidate in found]


def test_imbalance_says_when_it_changes_nothing(cli, ingest):
    ingest(TEXT, [row(name) for name, _, _ in TEXT])
    assert "changes nothing at ep 1" in cli("simulate", *JOB, "--imbalance", 1.3).err


def test_a_group_that_now_spans_nodes_is_priced_with_a_warning(cli, ingest):
    ingest(TEXT, [row(name, tp) for name, _, _ in TEXT for tp in (2, 4)])
    job = ("simulate", *JOB, "--nodes", 2, "--devices-per-node", 2, "--tp")
    assert "group of 4 spans nodes" in cli(*job, 4).err
    assert "spans nodes" not in cli(*job, 2).err


def test_images_beside_a_profile_count_towards_mfu_alone_and_say_so(cli):
    model = ("--model", "qwen3-vl-8b", "--device", "h100-sxm-80gb", "--seq-len", 4096)
    job = ("--nodes", 1, "--global-batch", 8, "--images", 2, "--json")
    cli("estimate", *model, "--images", 2, "--train-vision", "--tp", 1, "--name", "trained")
    stored = cli("simulate", "--profile", "trained", *job).json
    assert stored["mfu"] == pytest.approx(cli("simulate", *model, *job, "--train-vision").json["mfu"])
    assert "change only the MFU" in " ".join(stored["notes"])


def test_a_split_beside_a_script_sets_the_pipeline(cli, ingest, tmp_path):
    ingest(TEXT, [row(name, 2, more=",1") for name, _, _ in TEXT], ",sp")
    script = tmp_path / "train.sh"
    script.write_text(
        "torchrun pretrain_gpt.py --num-layers 8 --bf16 --tensor-model-parallel-size 2 --sequence-parallel "
        "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 1 --micro-batch-size 1 "
        "--overlap-grad-reduce\n"
    )
    for split, expected in (("3,2,2,1", (4, 1)), ("5,3", (2, 1)), ("0,2,1,1,1,1,1,1", (4, 2))):
        found = cli("simulate", *JOB, "--script", script, "--layers-per-stage", split, "--json").json
        assert (found["pp"], found["vpp"]) == expected
    assert found["overlap"] and found["tp_overlap"] is False


def test_the_notes_say_how_the_best_plan_bears_more_images_and_uneven_routing(cli, ingest):
    blocks = (*TOWER, TEXT[0], ("layer", "moe_layer", 8), TEXT[2])
    ingest(blocks, [row(name, more=",8") for name, _, _ in blocks], ",ep")
    job = (*JOB, "--pp", 1, "--zero", 0, "--no-overlap", "--json")
    found = cli("search", *job).json
    step_s, notes = found["candidates"][0]["step_time_s"], " ".join(found["notes"])
    # Four micro-batches, through five vision blocks or eight layers of 3 ms each.
    assert f"30% more images, the plan takes {4 * 5 * 0.3 * 3e-3 / step_s:.1%} longer" in notes
    uneven = cli("simulate", *job, "--imbalance", 1.3).json
    assert uneven["step_time_s"] - step_s == pytest.approx(4 * 8 * 0.3 * 3e-3)
    longer, gib = uneven["step_time_s"] / step_s - 1, uneven["peak_memory_bytes"] / 2**30
    assert f"--imbalance 1.3, the plan takes {longer:.1%} longer and needs {gib:.1f} GiB" in notes


def test_a_search_says_why_it_leaves_out_experts_sampled_without_sp(cli, ingest):
    blocks = (TEXT[0], ("layer", "moe_layer", 8), TEXT[2])
    ingest(blocks, [row(name, tp) for name, _, _ in blocks for tp in (1, 2)])
    found = cli("search", *JOB, "--json").json
    assert {candidate["tp"] for candidate in found["candidates"]} == {1}
    assert "tp 2, since experts with tp need sequence parallelism" in " ".join(found["notes"])
