"""A step time, split by block, pass and link, or by model chunk."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pipeline.curves.links import scope
from pipeline.search.chain import Floats, starts_of
from pipeline.search.cost import blocks_held
from pipeline.search.cost_model import CostModel
from pipeline.search.layout_costs import CostTerm
from pipeline.search.load import per_rank, rank_load
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate, Contribution, Term
from pipeline.spec.strategy import Strategy


def contributions(problem: Problem, strategy: Strategy) -> list[Contribution]:
    """Shares that sum to the step time, largest first."""
    model, layout = CostModel(problem), strategy.layout
    costs = model.costs([layout])
    split, counts = np.array([strategy.layers_per_chunk]), np.array([strategy.counts_per_chunk])
    load = rank_load(costs, starts_of(split), split, counts)
    held = blocks_held(costs, split, split)[0] + costs.chain.pinned(costs.chunks)
    passes = costs.schedule.critical_passes(costs.micro_batches, load.times)
    run, recomputed = passes @ held, passes @ blocks_held(costs, split, np.minimum(split, counts))[0]
    heaviest = held[costs.schedule.ranks == load.update_s[0].argmax()].sum(axis=0)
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
    crossings = costs.schedule.hops(np.array([model.traffic.crossings(layout.pp, layout.vpp)], np.float64))
    for chunk, crosses in enumerate(crossings[0].astype(bool).tolist()):
        # A chunk's sends are the hop before it and the hop after it.
        hop_s = float(costs.send_s[0, chunk]) - hop_s
        shares[f"send_recv {scope(1 + crosses)}", "send"] += hop_s * float(passes[chunk : chunk + 2].sum())
    op = "reduce_scatter + all_gather" if layout.zero else "all_reduce"
    nodes = max(group.nodes for group in model.groups(layout, point))
    shares[f"{op} {scope(nodes)}", "gradient_sync"] = float(heaviest @ terms[CostTerm.SYNC_S])
    found = [Contribution(block, term, time_s) for (block, term), time_s in shares.items() if time_s]
    return sorted(found, key=lambda share: -share.time_s)


class ChunkTimes(NamedTuple):
    """One model chunk, for one micro-batch."""

    forward_s: float
    backward_s: float
    weight_s: float
    """The weight gradients' part of `backward_s`."""
    recompute_s: float
    send_s: float


def chunk_times(problem: Problem, candidate: Candidate) -> list[ChunkTimes]:
    """The candidate's own stage times, which may be from an earlier release, shared among their chunks."""
    strategy = candidate.strategy
    costs, split = CostModel(problem).costs([strategy.layout]), np.array([strategy.layers_per_chunk])
    sums = (blocks_held(costs, split, split)[0] + costs.chain.pinned(costs.chunks)) @ costs.terms[0]
    recomputed = blocks_held(costs, split, np.minimum(split, strategy.counts_per_chunk))[0] @ costs.terms[0]

    def shared(field: str, weights: Floats) -> Floats:
        weights = weights + 1e-30
        stage_s = np.array([getattr(stage, field) for stage in candidate.stages])
        return np.asarray(weights * (stage_s / per_rank(costs, weights[None])[0])[costs.schedule.ranks])

    backward_s = shared("backward_s", sums[:, CostTerm.BACKWARD_S])
    columns = (
        shared("forward_s", sums[:, CostTerm.FORWARD_S]),
        backward_s,
        backward_s * sums[:, CostTerm.WEIGHT_GRADIENT_S] / (sums[:, CostTerm.BACKWARD_S] + 1e-30),
        shared("recompute_s", sums[:, CostTerm.SELECTIVE_S] + recomputed[:, CostTerm.FORWARD_S]),
        shared("send_s", costs.send_s[0]),
    )
    return list(map(ChunkTimes, *(column.tolist() for column in columns)))
