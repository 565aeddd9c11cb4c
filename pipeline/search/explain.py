"""A step time, split by block, pass and link."""

from collections import defaultdict

import numpy as np

from pipeline.curves.links import scope
from pipeline.search.chain import Floats, starts_of
from pipeline.search.cost import blocks_held
from pipeline.search.cost_model import CostModel
from pipeline.search.layout_costs import CostTerm, LayoutCosts
from pipeline.search.load import Load, rank_load, stalled_s
from pipeline.spec.problem import Problem
from pipeline.spec.result import Contribution, Term
from pipeline.spec.strategy import Strategy


def contributions(problem: Problem, strategy: Strategy) -> list[Contribution]:
    """Shares that sum to the step time, largest first."""
    model, layout = CostModel(problem), strategy.layout
    costs = model.costs([layout])
    split, counts = np.array([strategy.layers_per_chunk]), np.array([strategy.recompute_counts * layout.vpp])
    load = rank_load(costs, starts_of(split), split, counts)
    held = blocks_held(costs, split, split)[0] + costs.chain.pinned(costs.chunks)
    passes = _passes_on_critical_path(costs, load)
    run, recomputed = passes @ held, passes @ blocks_held(costs, split, np.minimum(split, counts))[0]
    heaviest = held[int(load.update_s[0].argmax()) :: layout.pp].sum(axis=0)
    terms = costs.terms[0].T

    by_block: dict[Term, Floats] = {
        "forward": run * terms[CostTerm.FORWARD_S],
        "backward": run * terms[CostTerm.BACKWARD_S],
        "recompute": run * terms[CostTerm.SELECTIVE_S] + recomputed * terms[CostTerm.FORWARD_S],
        "optimizer": heaviest * terms[CostTerm.OPTIMIZER_S],
    }
    shares: dict[tuple[str, Term], float] = defaultdict(float)
    for term, times_s in by_block.items():
        for kind, time_s in zip(costs.chain.kinds, times_s.tolist(), strict=True):
            shares[kind.name, term] += time_s
    shares["step overhead", "optimizer"] = problem.runtime.step_overhead_s

    point = model.point_of(layout)
    hop_s = 0.0
    for chunk, crosses in enumerate(model.traffic.crossings(layout.pp, layout.vpp)):
        # A chunk's sends are the hop before it and the hop after it.
        hop_s = float(costs.send_s[0, chunk]) - hop_s
        shares[f"send_recv {scope(1 + crosses)}", "send"] += hop_s * float(passes[chunk : chunk + 2].sum())
    op = "reduce_scatter + all_gather" if layout.zero else "all_reduce"
    nodes = max(group.nodes for group in model.groups(layout, point))
    shares[f"{op} {scope(nodes)}", "gradient_sync"] = float(heaviest @ terms[CostTerm.SYNC_S])
    found = [Contribution(block, term, time_s) for (block, term), time_s in shares.items() if time_s]
    return sorted(found, key=lambda share: -share.time_s)


def _passes_on_critical_path(costs: LayoutCosts, load: Load) -> Floats:
    """How many times each chunk's time counts in `load.pipeline_s`."""
    slowest, micro_batches = int(load.time_s[0].argmax()), int(costs.micro_batches[0])
    passes = np.full(costs.chunks, float(costs.vpp == 1))
    passes[slowest :: costs.pp] = micro_batches
    if costs.vpp == 1:
        return passes
    # The stall is linear in the chunks' times, so one chunk at a time gives its weights.
    largest = (np.arange(costs.chunks) == load.chunk_s[0].argmax()).astype(np.float64)
    stalled = micro_batches * stalled_s(np.ones(costs.chunks), largest, costs.pp, costs.vpp)
    steady = max(passes, stalled, key=lambda counts: float(counts @ load.chunk_s[0]))
    total: Floats = steady + (costs.pp - 1) * largest
    return total
