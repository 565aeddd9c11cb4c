"""The mixers beyond plain attention: their masks by brute force, and their FLOPs and caches by
transformers."""

from dataclasses import replace
from itertools import product

import pytest

from pipeline.analytic.cache import layer_cache
from pipeline.analytic.flops import count_flops
from pipeline.analytic.masks import Mask
from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import count_parameters
from pipeline.analytic.shardings import default_shardings, sharding_fault
from pipeline.analytic.table import Work
from pipeline.ingest.hf.config import model_from_config
from pipeline.spec.model import distinct_blocks
from pipeline.spec.profile import Sharding
from pipeline.workflows.catalog import find_model
from tests.analytic.test_flops_counter import eager
from tests.analytic.tiny_configs import tiny_config

torch = pytest.importorskip("torch")


def both(family, **changes):
    config = tiny_config(family, **changes)
    return model_from_config(config, family), eager(config)


def forward_flops(real, length):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False, depth=None) as counter:
        real(input_ids=torch.randint(1, 100, (1, length)), use_cache=False)
    by_module = counter.get_flop_counts()
    angles = sum(sum(counts.values()) for name, counts in by_module.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - angles - by_module["Global"].get(torch.ops.aten.convolution, 0)


def our_forward_flops(model, length):
    return sum(count_flops(model, {length: 1}).forward.values())


def count(model, mixer):
    return sum(layer.mixer == mixer for layer in model.stack)


@pytest.mark.parametrize(
    ("mask", "reads"),
    [
        (Mask(), lambda query: query + 1),
        (Mask(48), lambda query: min(query + 1, 48)),
        (Mask(300, chunked=True), lambda query: query % 300 + 1),
        (Mask(None, 4), lambda query: (query + 1) // 4),
        (Mask(50, 4), lambda query: min((query + 1) // 4, 50)),
    ],
)
def test_masks_against_counting_each_query(mask, reads):
    for length in (256, 1000, 4096):
        each = [reads(query) for query in range(length)]
        # The convention counts half of the diagonal.
        assert abs(mask.half_pairs(length) / 2 - sum(each)) <= length / 2
        assert mask.keys_read(length) == max(each)


def test_mamba_flops():
    model, real = both("nemotron_h")
    mamba, length = model.mamba, 32
    inner, chunks = mamba.heads * mamba.head_dim, length // mamba.chunk
    masked = length * mamba.chunk * (mamba.groups * mamba.state + inner)
    # The reference scores a chunk for each head, not each group, and passes the states on by one more
    # product.
    repeated = 2 * length * mamba.chunk * (mamba.heads - mamba.groups) * mamba.state
    passing = 2 * (chunks + 1) ** 2 * inner * mamba.state
    flops = count_flops(model, {length: 1}).forward
    ours = (
        sum(flops.values()) + flops["attention_core"] + count(model, "mamba") * (masked + repeated + passing)
    )
    assert ours == forward_flops(real, length)


def test_delta_net_flops():
    model, real = both("qwen3_next")
    net, length = model.delta_net, 128
    keys, values = net.value_heads * net.key_head_dim, net.value_heads * net.value_head_dim
    masked = length * 64 * (2 * keys + values)
    triangular_solves = length * 64 * (keys + values)  # The counter does not see them.
    flops = count_flops(model, {length: 1}).forward
    ours = (
        sum(flops.values())
        + flops["attention_core"]
        + count(model, "delta_net") * (masked - triangular_solves)
    )
    assert ours == forward_flops(real, length)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v32", {}), ("glm_moe_dsa", {"index_topk_pattern": "FSFS"}), ("minimax_m3_vl_text", {})],
)
def test_sparse_attention_flops(family, changes):
    """The reference works out every pair and masks afterwards, like an indexer that picks all keys."""
    model, real = both(family, **changes)
    indexer, length = model.indexer, 12
    dense = replace(model, indexer=replace(indexer, top_k=length))
    flops = count_flops(dense, {length: 1}).forward
    head_sum = (
        0 if indexer.block else 2
    )  # The weighted sum over its heads, which the reference makes a product.
    unseen = count(model, "sparse") * length**2 * indexer.heads * (indexer.head_dim + head_sum)
    assert sum(flops.values()) + flops["attention_core"] + unseen == forward_flops(real, length)
    assert our_forward_flops(model, length) < our_forward_flops(dense, length)


def test_compressed_attention_flops():
    model, real = both("deepseek_v4", compress_ratios=[0, 4, 128, 4], sliding_window=128, index_topk=32)
    indexer, length = model.indexer, 128
    masked_scores = count(model, "compressed_sparse") * length**2 // 4 * indexer.heads * indexer.head_dim
    flops = count_flops(model, {length: 1}).forward
    assert sum(flops.values()) + flops["attention_core"] + masked_scores == forward_flops(real, length)


def test_zero_compute_experts_take_their_share_of_the_tokens():
    model = find_model("longcat-flash")
    without = replace(model, experts=replace(model.experts, zero_count=0))
    routed = [count_flops(one, {4096: 1}).of("routed_experts") for one in (model, without)]
    assert 3 * routed[0] == 2 * routed[1]
    assert round(count_parameters(model).active / 1e9) == 28  # Published: 27 billion, without the embedding.


def kept_by(layer):
    return sum(value.numel() for value in vars(layer).values() if torch.is_tensor(value) and value.dim() > 1)


@pytest.mark.parametrize(
    "family", ["nemotron_h", "qwen3_next", "gemma4_text", "mimo_v2_flash", "llama4_text"]
)
def test_the_cache_against_what_transformers_keeps(family):
    model, real = both(family)
    with torch.no_grad():
        cache = real.eval()(input_ids=torch.randint(1, 100, (1, 140)), use_cache=True)
    for layer, theirs in zip(model.stack, cache.past_key_values.layers, strict=True):
        ours = layer_cache(model, layer, 140)
        if layer.attends:
            # Between steps, transformers drops the key that the next token will push out of a window.
            tokens = theirs.keys.shape[2]
            assert ours.elements == kept_by(theirs) // tokens * (tokens + bool(layer.window))
        elif layer.mixer != "none":
            state, convolution = theirs.recurrent_states[0], theirs.conv_states[0]
            assert ours == (0, 0, 4 * state.numel() + 2 * convolution[..., 1:].numel())


def test_sparse_attention_keeps_every_key_and_reads_few():
    model = find_model("deepseek-v3.2")
    cache = layer_cache(model, model.stack[-1], 100_000, tp=8)
    assert cache == (100_000 * (576 + 128), 2048 * 576 + 100_000 * 128, 0)


def test_compressed_attention_keeps_a_window_and_summaries():
    model, tokens = find_model("deepseek-v4-flash"), 2**20
    plain, sparse, dense = (layer_cache(model, model.stack[index], tokens) for index in (0, 2, 3))
    assert plain.elements == 128 * 512
    assert sparse.read_elements == (128 + 512) * 512 + tokens // 4 * 128
    assert dense.read_elements == (128 + tokens // 128) * 512
    assert sparse.elements == pytest.approx(tokens // 4 * (512 + 128), rel=1e-3)


@pytest.mark.parametrize("name", ["nemotron-3-super", "qwen3.5-122b", "gemma4-31b", "deepseek-v4-flash"])
def test_sharding_loses_no_work(name):
    """Over all ranks, the mixers compute what one device would, and only small tensors are repeated."""
    model = find_model(name)
    for block, (tp, cp) in product(distinct_blocks(model.blocks())[1:-2], [(2, 1), (1, 4), (2, 2)]):
        whole, part = (
            sum(
                op.flops
                for op in block_table(model, block, Work(1, 8192, sharding)).operations
                if op.part != "indexer"
            )
            for sharding in (Sharding(), Sharding(tp, tp > 1, cp, 1, tp))
        )
        assert part * tp * cp == whole


def test_the_mixers_limit_tp_and_cp():
    hybrid, linear = find_model("nemotron-h-56b"), find_model("qwen3.5-122b")
    assert "8 Mamba groups" in sharding_fault(hybrid, Sharding(16, True, etp=16), 8192)
    assert sharding_fault(hybrid, Sharding(8, True, 4, etp=8), 8192) is None
    assert max(one.tp * one.cp for one in default_shardings(linear, 262144, 8)) == 16
