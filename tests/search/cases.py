"""Small random planning problems, and the brute force that the search is checked against."""

import random
from functools import cache
from itertools import groupby, product

import numpy as np

from pipeline.frameworks.registry import launchable, parse_target
from pipeline.search.chain import starts_of
from pipeline.search.cost_model import CostModel
from pipeline.search.legality import split_rule
from pipeline.search.load import rank_load, step_s_if_fits
from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.problem import Job, Problem
from pipeline.spec.profile import Block, BlockCost, ProfileInfo, Sharding
from pipeline.spec.strategy import Strategy
from pipeline.spec.units import MIB


def links(intra_us_per_mib=10.0, inter_us_per_mib=100.0):
    return tuple(
        LinkPoint("send_recv", 2, nodes, size * MIB, rate * size, 1, 0.0, "measured")
        for nodes, rate in ((1, intra_us_per_mib), (2, inter_us_per_mib))
        for size in (1, 4096)
    )


def point(block, cost, sharding=None, micro_batch=1, seq_len=1024):
    return BlockPoint(block, sharding or Sharding(), micro_batch, seq_len, cost, 1, 0.0, 0.0, "measured")


def random_problem(seed, kinds, layers, devices, target="megatron"):
    """Costs are drawn freely, so nothing physical can hide a wrong shortcut. The limit is set later."""
    rng = random.Random(seed)
    order = [rng.randrange(kinds) for _ in range(layers)]
    order = sorted(order) if rng.random() < 0.5 else order
    blocks = [Block(f"layer{kind}", "layer", len(list(run))) for kind, run in groupby(order)]
    blocks = [Block("embedding", "embedding", 1), *blocks, Block("head", "head", 1)]
    if rng.random() < 0.3:
        blocks.insert(0, Block("tower", "vision_layer", 2, frozen=rng.random() < 0.5))
    points = []
    for name in dict.fromkeys(block.name for block in blocks):
        forward, backward = rng.uniform(300, 3000), rng.uniform(600, 6000)
        weight, saved, workspace = (rng.randint(*span) * MIB for span in ((5, 60), (20, 400), (0, 100)))
        for size in (1, 2):
            cost = BlockCost(
                forward * size**0.9, backward * size**0.9, 8 * MIB * size, weight, saved * size, workspace
            )
            points.append(point(name, cost, micro_batch=size))
    per_node = rng.choice([size for size in (1, 2, 3, 4) if devices % size == 0])
    job = Job(
        devices // per_node, per_node, devices * rng.choice([1, 2, 4, 12]), 1024, 2**50, parse_target(target)
    )
    if rng.random() < 0.2:
        job = Job(job.nodes, per_node, rng.choice([1, 2, 4]), 1024, 2**50, job.target)
    info = ProfileInfo("random", "random", tuple(blocks), "bf16", "measured")
    return Problem(info, Curves(tuple(points), links(rng.uniform(1, 30), rng.uniform(10, 200))), job)


def even_problem(pp, micro_batches, layers):
    """A layer's forward pass and each half of its backward pass take one second. All else is free."""
    blocks = (Block("embedding", "embedding", 1), Block("layer", "layer", layers), Block("head", "head", 1))
    free, layer = BlockCost(0, 0, 0, 0, 0), BlockCost(1e6, 2e6, 0, 0, MIB, weight_gradient_us=1e6)
    points = (point("embedding", free), point("layer", layer), point("head", free))
    info = ProfileInfo("even", "even", blocks, "bf16", "measured")
    return Problem(info, Curves(points, links(0, 0)), Job(1, pp, micro_batches, 1024, 2**50))


@cache
def compositions(layers, least):
    if len(least) == 1:
        return [(layers,)] if layers >= least[0] else []
    return [(n, *rest) for n in range(least[0], layers + 1) for rest in compositions(layers - n, least[1:])]


def brute_force_s(problem, layout, per_stage=False):
    """The least step time over every launchable split and every recompute count; inf if none fits."""
    layers, chunks = problem.profile.layers, layout.pp * layout.vpp
    least = tuple(split_rule(problem, layout.pp, layout.vpp).least_layers(chunks))
    plans = []
    for split in compositions(layers, least):
        plain = Strategy(layout, split, ())
        if launchable(problem.job.target).can_split(problem, plain):
            each = [range(max(plain.chunks_of(stage)) + 1) for stage in range(layout.pp)]
            shared = [(count,) * layout.pp for count in range(max(split) + 1)]
            plans += [
                (split, [counts[rank] for rank in layout.chunk_ranks])
                for counts in (product(*each) if per_stage else shared)
            ]
    if not plans:
        return np.inf
    splits, counts = (np.array(column).T[None] for column in zip(*plans, strict=True))
    costs = CostModel(problem).costs([layout])
    load = rank_load(costs, starts_of(splits), splits, counts)
    return float(step_s_if_fits(costs, load, np.array([problem.job.memory_limit_bytes])).min())
