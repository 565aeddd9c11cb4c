"""Faults that users reported in other planners and frameworks, each for its whole kind."""

import pytest

GIB = 2**30
H100 = ("--device", "h100-sxm-80gb", "--seq-len", 4096)
QWEN = ("--model", "qwen3-30b-a3b", *H100, "--nodes", 4, "--global-batch", 256)
LLAMA = ("--model", "llama3-8b", *H100, "--global-batch", 48)


@pytest.fixture
def simulate(cli):
    return lambda *arguments: cli("simulate", *arguments, "--json").json


def state_bytes(plan):
    return sum(plan["stages"][0][f"{part}_bytes"] for part in ("weight", "gradient", "optimizer"))


def test_the_attention_kernel_decides_the_fit_and_the_reserve_is_stated(simulate):
    job = (
        "--model",
        "opt-1.3b",
        "--device",
        "a100-sxm-40gb",
        "--seq-len",
        2048,
        "--nodes",
        1,
        "--global-batch",
        16,
        "--micro-batch",
        2,
    )
    flash, unfused = (simulate(*job, "--attention", kernel) for kernel in ("flash", "unfused"))
    assert flash["fits"] and not unfused["fits"] and flash["profile_id"] != unfused["profile_id"]
    assert flash["memory_limit_bytes"] < 39 * GIB
    assert any("outside torch" in note and "allocator slack" in note for note in flash["notes"])


def test_experts_shard_over_their_own_grid(simulate):
    experts = 48 * 128 * 3 * 2048 * 768
    dense = 30_532_122_624 - experts
    expected = experts / 8 * (6 + 12 / 4) + dense * (6 + 12 / 32)
    assert experts / 8 * 9 / GIB == pytest.approx(30.4, abs=0.05)
    assert state_bytes(simulate(*QWEN, "--ep", 8, "--zero", 1)) == pytest.approx(expected, rel=0.002)


def test_raising_ep_leaves_routed_activations_alone(simulate):
    assert len({simulate(*QWEN, "--ep", ep)["stages"][0]["activation_bytes"] for ep in (2, 8, 32)}) == 1


def test_experts_across_nodes_pay_for_the_network(simulate):
    job = (*QWEN, "--micro-batch", 4)  # With fewer tokens, the host is the limit and hides the network.
    inside, across = (simulate(*job, "--ep", ep)["stages"][0]["forward_s"] for ep in (8, 32))
    assert across > 1.1 * inside


def test_hybridep_keeps_room_for_every_token_of_its_group(simulate):
    """The example in DeepEP's guide to HybridEP: 64 ranks of 4,096 tokens, 7,168 wide, take 3.5 GiB."""
    job = ("--model", "deepseek-v3", "--device", "gb200-nvl72", "--seq-len", 4096, "--nodes", 64)
    job += ("--global-batch", 4096, "--ep", 64, "--pp", 4, "--dispatcher")
    plain, hybrid = (simulate(*job, name)["stages"] for name in ("alltoall", "hybridep"))
    extra = {more["memory_bytes"] - less["memory_bytes"] for less, more in zip(plain, hybrid, strict=True)}
    assert extra == {3.5 * GIB}


def test_a_plan_that_only_hybrideps_buffer_overfills_takes_another_dispatcher(cli, simulate):
    plan = (*QWEN, "--tp", 1, "--cp", 1, "--ep", 16, "--pp", 1, "--zero", 1, "--micro-batch", 1)
    plan += ("--recompute", "none", "--offload", "none", "--no-ep-overlap")
    best = cli("search", *plan, "--json").json["candidates"][0]
    assert best["dispatcher"] == "hybridep"
    tight = cli("search", *plan, "--memory-limit", f"{best['peak_memory_bytes'] - 2**20}B", "--json").json
    assert tight["candidates"][0]["dispatcher"] == "deepep"


def test_a_pick_that_few_runs_check_names_a_plainer_plan(cli):
    job = ("--model", "qwen3-30b-a3b", "--device", "b300-sxm", "--seq-len", 4096, "--nodes", 1, "--tp", 1)
    job += ("--global-batch", 512, "--cp", 1, "--pp", 1, "--ep", 8, "--zero", 1, "--offload", "none")
    assert "the one from --no-ep-overlap." in " ".join(cli("search", *job).err.split())
    assert "Few public" not in cli("search", *job, "--no-ep-overlap").err


def test_nvfp4_is_planned_without_fsdp_or_tp_overlap(cli):
    job = ("--model", "llama3-8b", "--device", "b200-sxm-180gb", "--seq-len", 4096, "--nodes", 1)
    job += ("--global-batch", 64, "--tp", 2, "--sp", "--cp", 1, "--pp", 1, "--json", "--precision")
    for precision, has_both in (("mxfp8", True), ("nvfp4", False)):
        plans = cli("search", *job, precision).json["candidates"]
        assert any(plan["zero"] > 1 for plan in plans) == has_both
        assert ("--tp-comm-overlap" in cli("export", "last:recommended").out) == has_both


def test_uneven_routing_costs_time_and_memory(simulate):
    even, uneven = (simulate(*QWEN, "--ep", 8, "--imbalance", factor) for factor in (1, 1.3))
    for figure in ("pipeline_time_s", "peak_memory_bytes"):
        assert 1.01 < uneven[figure] / even[figure] < 1.3
    assert any("--imbalance" in note for note in even["notes"])


def test_the_logits_can_make_the_last_stage_the_tightest(simulate):
    plan = simulate(*LLAMA, "--seq-len", 8192, "--nodes", 1, "--pp", 2, "--recompute", "full")
    first, last = plan["stages"]
    assert last["activation_bytes"] + last["workspace_bytes"] > 8192 * 128256 * 4
    assert plan["peak_memory_bytes"] == last["memory_bytes"] > first["memory_bytes"]


def test_the_gradient_link_follows_from_where_the_ranks_sit(simulate):
    two_nodes = simulate(*LLAMA, "--tp", 8, "--nodes", 2)
    one_node = simulate(*LLAMA, "--tp", 8, "--nodes", 1, "--devices-per-node", 16)
    assert two_nodes["dp"] == one_node["dp"] == 2
    assert two_nodes["gradient_sync_s"] > 3 * one_node["gradient_sync_s"]


def test_norms_are_not_divided_by_tp(simulate):
    whole, split = (
        simulate(*LLAMA, "--nodes", 1, "--pp", 4, "--tp", tp)["stages"][1]["weight_bytes"] for tp in (1, 2)
    )
    assert 2 * split - whole == 8 * 2 * 4096 * 2


@pytest.mark.parametrize("target", ["megatron", "megatron@0.12", "mindspeed@1.1"])
def test_pp_need_not_divide_the_layers_and_none_goes_missing(cli, target):
    found = cli(
        "search", *LLAMA, "--nodes", 7, "--global-batch", 64, "--pp", 7, "--target", target, "--json"
    ).json
    assert {sum(c["layers_per_chunk"]) for c in found["candidates"]} == {32}
    if target == "megatron@0.12":
        assert all(len(set(c["layers_per_stage"][1:-1])) == 1 for c in found["candidates"])


@pytest.mark.parametrize(("batch", "nearest"), [(3, 6), (16, 18)])
def test_interleaving_names_the_nearest_batch_that_works(cli, batch, nearest):
    plan = (*LLAMA, "--nodes", 6, "--tp", 8, "--pp", 6, "--global-batch", batch)
    assert f"works is {nearest})" in cli("simulate", *plan, "--vpp", 2, code=2).err
    cli("simulate", *plan)


def test_interleaving_is_allowed_at_pp_2_and_trades_bubble_for_sends(simulate):
    plain, interleaved = (
        simulate(*LLAMA, "--nodes", 1, "--tp", 4, "--pp", 2, "--vpp", vpp) for vpp in (1, 4)
    )
    assert interleaved["launchable"] and interleaved["bubble_s"] < plain["bubble_s"] / 2
    assert interleaved["stages"][0]["send_s"] == pytest.approx(7 * plain["stages"][0]["send_s"])


def test_tp_above_the_kv_groups_depends_on_the_core_version(cli):
    plan = (*QWEN, "--tp", 8, "--ep", 4)
    assert "0.16" in cli("simulate", *plan, "--target", "megatron@0.15", code=2).err
    assert cli("simulate", *plan, "--target", "megatron@0.16", "--json").json["sp"]
    found = cli(
        "search", *QWEN, "--vpp", 1, "--ep", 8, "--target", "megatron@0.15", "--keep", "all", "--json"
    ).json
    assert max(c["tp"] for c in found["candidates"]) == 4


def test_mindspeed_needs_more_layers_on_a_stage_than_the_dense_ones(cli):
    job = (
        "search",
        "--model",
        "deepseek-v3",
        *H100,
        "--nodes",
        128,
        "--global-batch",
        4096,
        "--ep",
        16,
        "--pp",
        16,
    )
    assert "dense" in cli(*job, "--target", "mindspeed@2.0.0", code=2).err
    padded = cli(*job, "--target", "mindspeed@2.3.0", "--memory-limit", "200GiB", "--json").json["candidates"]
    assert min(c["layers_per_chunk"][0] for c in padded) >= 3


def test_a_vision_tower_pushes_layers_off_the_first_stage(cli):
    job = (
        "--model",
        "qwen2.5-vl-7b",
        *H100,
        "--nodes",
        1,
        "--global-batch",
        64,
        "--tp",
        2,
        "--pp",
        4,
        "--vpp",
        1,
    )

    def first_stage(*images):
        return cli("search", *job, *images, "--json").json["candidates"][0]["stages"][0]

    text, frozen, trained = (
        first_stage(),
        first_stage("--images", 1),
        first_stage("--images", 1, "--train-vision"),
    )
    assert text["layers"] > frozen["layers"] > trained["layers"]
    assert (
        frozen["gradient_bytes"] < 2 * frozen["weight_bytes"]
        and trained["gradient_bytes"] == 2 * trained["weight_bytes"]
    )


def test_a_result_names_the_points_that_would_open_an_axis(cli):
    cli("estimate", "--model", "llama3-8b", *H100, "--tp", "1,2", "--cp", 1, "--name", "narrow")
    found = cli(
        "search", "--profile", "narrow", "--nodes", 1, "--global-batch", 8, "--tp", "2,4", "--json"
    ).json
    assert {c["tp"] for c in found["candidates"]} == {2}
    assert any("no sample of layer at tp 4" in note for note in found["notes"])
