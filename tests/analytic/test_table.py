"""The table of operations under sharding, against published formulas and counts made cell by cell."""

import random
from dataclasses import replace

import pytest

from pipeline.analytic.estimate import estimate_profile
from pipeline.analytic.images import patch_grid
from pipeline.analytic.mlp import experts_hit
from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import UNPADDED
from pipeline.analytic.table import Work
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Experts, Window
from pipeline.spec.profile import Block, Sharding
from pipeline.spec.vision import Images
from pipeline.workflows.catalog import find_device, find_model, list_models

LAYER, MOE_LAYER, HEAD = (Block(name, name, 1) for name in ("layer", "moe_layer", "head"))
H100 = find_device("h100-sxm-80gb")


def total(model, block, work, field, part=None):
    operations = block_table(model, block, work).operations
    return sum(getattr(op, field) for op in operations if part in (None, op.part))


def cost_of(model, block, sharding, seq_len=4096, device=H100, **options):
    profile = estimate_profile(model, device, seq_len, shardings=[sharding], micro_batches=[1], **options)
    return next(sample.cost for sample in profile.samples if sample.block == block)


@pytest.mark.parametrize(("tp", "sp"), [(1, False), (8, False), (8, True)])
def test_a_gpt_layer_saves_what_korthikanti_et_al_derive(tp, sp):
    # "Reducing Activation Recomputation in Large Transformer Models", table 2, for GPT-3's shape.
    model = replace(find_model("opt-175b"), attention_dropout=True)
    cost = cost_of(model, "layer", Sharding(tp, sp, 1, 1, tp), 2048, attention="unfused")
    selective = 2048 * 12288 * (34 / tp if sp else 10 + 24 / tp)
    assert cost.activation_bytes == pytest.approx(selective + 5 * 96 * 2048**2 / tp, rel=0.01)
    assert cost.activation_bytes - cost.selective_bytes == pytest.approx(selective, rel=0.01)


@pytest.mark.parametrize("name", ["llama3-70b", "deepseek-v3", "gpt-oss-20b", "opt-13b", "qwen3-235b-a22b"])
def test_the_ranks_of_a_group_do_the_unsharded_flops_between_them(name):
    model = find_model(name)
    for block in model.blocks():
        whole = total(model, block, Work(2, 8192, kernels=UNPADDED), "flops")
        for sharding in (Sharding(4, True, 1, 1, 4), Sharding(2, True, 4, 8, 1), Sharding(1, False, 2, 4, 2)):
            for cp_type in ("ring", "all_to_all"):
                work = Work(2, 8192, sharding, kernels=UNPADDED._replace(cp_type=cp_type))
                assert total(model, block, work, "flops") * sharding.tp * sharding.cp == whole


def test_tp_shards_matrices_but_not_norms_routers_or_a_last_kv_head():
    model = find_model("qwen3-30b-a3b")
    work = Work(1, 4096, Sharding(8, True, 1, 16, 2))
    held = {op.name: op.parameters for op in block_table(model, MOE_LAYER, work).operations}
    assert held["qkv"] == 2048 * (32 // 8 + 2) * 128
    assert (held["attention_norm"], held["router"]) == (2048, 2048 * 128)
    assert held["experts_up"] + held["experts_down"] == 128 // 16 * 3 * 2048 * 768 // 2


def test_the_vocabulary_is_padded_as_megatron_pads_it():
    work = Work(1, 8, Sharding(8, False, 1, 1, 8))
    assert 8 * total(find_model("llama3-8b"), HEAD, work, "parameters") == 129_024 * 4096


def test_ep_divides_the_experts_weights_but_not_their_activations():
    model = find_model("deepseek-v3")
    few, many = (cost_of(model, "moe_layer", Sharding(ep=ep)) for ep in (8, 64))
    assert few.expert_weight_bytes == 8 * many.expert_weight_bytes == 32 * 3 * 7168 * 2048 * 2
    assert few.expert_activation_bytes == many.expert_activation_bytes > 0


@pytest.mark.parametrize(
    ("name", "block", "inside", "across"),
    [
        ("llama3-70b", "layer", Sharding(8, True, 1, 1, 8), Sharding(16, True, 1, 1, 16)),
        ("deepseek-v3", "moe_layer", Sharding(2, True, 1, 8, 1), Sharding(2, True, 1, 8, 2)),
    ],
)
def test_only_a_group_that_leaves_the_node_feels_the_network(name, block, inside, across):
    model, slow = find_model(name), replace(H100, inter_node_bytes_per_s=1e9)
    assert cost_of(model, block, inside, device=slow) == cost_of(model, block, inside)
    assert (
        cost_of(model, block, across, device=slow).forward_us > 2 * cost_of(model, block, across).forward_us
    )


@pytest.mark.parametrize(("tokens", "cached", "window"), [(40, 0, 8), (40, 0, 64), (1, 30, 8), (5, 6, 8)])
def test_attention_flops_follow_the_cells_that_the_mask_allows(tokens, cached, window):
    model = replace(find_model("llama3-8b"), window=Window(window))
    # A cell on an edge of the band counts as a half.
    cells = sum(
        0.5 if query - key in (0, window) else 0 < query - key < window
        for query in range(cached, cached + tokens)
        for key in range(cached + tokens)
    )
    flops = total(model, LAYER, Work(1, tokens, cached_tokens=cached), "flops", "attention_core")
    assert flops == 4 * cells * 32 * 128


def test_the_cache_holds_kv_heads_or_the_latent():
    work = Work(2, 1, Sharding(4, False, 1, 1, 4), cached_tokens=339)
    assert total(find_model("llama2-70b"), LAYER, work, "cache_elements") == 2 * 340 * 2 * (8 // 4) * 128
    assert total(find_model("deepseek-v3"), LAYER, work, "cache_elements") == 2 * 340 * (512 + 64)


def test_the_experts_that_a_few_tokens_hit_match_a_simulation():
    rng = random.Random(0)
    hit = [len({expert for _ in range(10) for expert in rng.sample(range(64), 4)}) for _ in range(500)]
    assert experts_hit(Experts(64, 4, 8), 10) == pytest.approx(sum(hit) / 500, rel=0.02)


def test_the_kernels_and_the_dtype_change_the_cost():
    model = find_model("llama3-8b")
    flash, unfused = (cost_of(model, "layer", Sharding(), attention=kind) for kind in ("flash", "unfused"))
    assert unfused.activation_bytes - flash.activation_bytes == pytest.approx(2 * 32 * 4096**2, rel=0.01)
    assert unfused.forward_us > flash.forward_us
    wide = cost_of(model, "layer", Sharding(), dtype="fp32")
    assert wide.weight_bytes == 2 * flash.weight_bytes and wide.forward_us > 4 * flash.forward_us
    plain, fused = (cost_of(model, "head", Sharding(), kernels=Kernels("flash", on)) for on in (False, True))
    assert plain.activation_bytes - fused.activation_bytes == 2 * 4096 * 128_256


def test_a_frozen_tower_has_no_backward_pass_and_its_cost_follows_the_images():
    model = find_model("kimi-k2.5")
    frozen, trained, longer = (
        cost_of(model, "vision_layer", Sharding(), length, images=Images(4, trained=on))
        for length, on in ((4096, False), (4096, True), (8192, True))
    )
    assert (frozen.backward_us, frozen.activation_bytes, frozen.forward_us) == (0, 0, trained.forward_us)
    assert trained == longer and trained.backward_us > 0 and trained.activation_bytes > 0
    assert cost_of(model, "projector", Sharding(), images=Images(4)).backward_us > 0


def test_every_preset_has_a_whole_estimate_that_never_beats_the_peak():
    for model in list_models():
        profile = estimate_profile(model, H100, 2048, micro_batches=[1], images=Images(), links=False)
        blocks = {block.name: block for block in profile.info.blocks}
        assert {sample.block for sample in profile.samples} == set(blocks)
        for name, sharding, batch, length, cost in profile.samples[::7]:
            assert all(figure is None or figure >= 0 for figure in cost) and None not in cost[:13]
            flops = total(model, blocks[name], Work(batch, length, sharding, images=Images()), "flops")
            assert cost.forward_us > flops / 989e6
            assert cost.expert_weight_bytes <= cost.weight_bytes
            assert cost.selective_bytes <= cost.activation_bytes


def test_qwen_images_are_resized_as_by_its_own_processor():
    processing = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    rng = random.Random(0)
    for name in ("qwen2.5-vl-7b", "qwen3-vl-8b"):
        vision = find_model(name).vision
        for _ in range(300):
            width, height = (round(40 * 150 ** rng.random()) for _ in range(2))
            most = rng.choice([100_000, vision.max_pixels])
            sides = processing.smart_resize(height, width, 2 * vision.patch, vision.min_pixels, most)
            grid = patch_grid(vision, Images(1, width, height, max_pixels=most))
            assert (grid.rows * vision.patch, grid.columns * vision.patch) == sides
