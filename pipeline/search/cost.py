"""The one function that prices a strategy. The search prices its candidates with the same code."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from pipeline.search.chain import Floats, Ints, starts_of
from pipeline.search.cost_model import CostModel
from pipeline.search.layout_costs import CostTerm, LayoutCosts
from pipeline.search.load import PER_STAGE, Load, fitted_load, per_rank, rank_load
from pipeline.spec.problem import Problem
from pipeline.spec.profile import weakest
from pipeline.spec.result import Candidate, Stage
from pipeline.spec.strategy import Strategy


def price(problem: Problem, strategy: Strategy) -> Candidate:
    """Time and memory of a strategy, whether or not it fits or any framework would launch it."""
    model = CostModel(problem)
    return price_all(model, model.costs([strategy.layout]), [strategy])[0]


def with_least_recompute(problem: Problem, strategy: Strategy) -> Strategy:
    """Each stage recomputes only what it must to fit, or everything if it cannot."""
    costs, split = CostModel(problem).costs([strategy.layout]), np.array([strategy.layers_per_chunk])
    limit_bytes = np.array([float(problem.job.memory_limit_bytes)])
    _, counts = fitted_load(costs, starts_of(split), split, np.array([PER_STAGE]), limit_bytes)
    return replace(strategy, recompute_counts=tuple(np.resize(counts[0], costs.pp).tolist()))


def price_all(model: CostModel, costs: LayoutCosts, strategies: Sequence[Strategy]) -> list[Candidate]:
    """One strategy per row of `costs`."""
    splits = np.array([strategy.layers_per_chunk for strategy in strategies])
    counts = np.array([strategy.counts_per_chunk for strategy in strategies])
    load = rank_load(costs, starts_of(splits), splits, counts)
    stages = _stages(costs, splits, counts, load, model.problem.runtime.step_overhead_s)
    pipeline = costs.schedule.time_s(costs.micro_batches, load.times)
    rows = zip(
        strategies,
        stages,
        load.update_s.argmax(axis=1).tolist(),
        pipeline.tolist(),
        np.maximum(pipeline - costs.micro_batches * load.times.rank_s.max(axis=1), 0).tolist(),
        load.memory_bytes.max(axis=1).tolist(),
        strict=True,
    )
    return [_candidate(model, *row) for row in rows]


def blocks_held(costs: LayoutCosts, splits: Ints, layers: Ints) -> Floats:
    """[layout, chunk, kind]: the kinds of each chunk's first `layers` layers. Pinned blocks count 0."""
    held = np.zeros((*splits.shape, len(costs.chain.kinds)))
    for kind in range(costs.chain.layer_kinds):
        held[:, :, kind] = costs.chain.among(kind, starts_of(splits), layers)
    return held


def _stages(
    costs: LayoutCosts, splits: Ints, counts: Ints, load: Load, overhead_s: float
) -> list[tuple[Stage, ...]]:
    held = blocks_held(costs, splits, splits) + costs.chain.pinned(costs.chunks)
    sums = per_rank(costs, held @ costs.terms).transpose(2, 0, 1)
    whole = {
        "layers": per_rank(costs, splits.astype(np.float64)),
        "recompute_layers": per_rank(costs, np.minimum(counts, splits).astype(np.float64)),
        "weight_bytes": sums[CostTerm.WEIGHT_BYTES],
        "gradient_bytes": sums[CostTerm.GRADIENT_BYTES],
        "optimizer_bytes": sums[CostTerm.OPTIMIZER_BYTES],
        "activation_bytes": load.activation_bytes,
        "recompute_bytes": load.working_bytes,
        "workspace_bytes": load.workspace_bytes,
    }
    times = {
        "forward_s": sums[CostTerm.FORWARD_S],
        "backward_s": sums[CostTerm.BACKWARD_S],
        "recompute_s": sums[CostTerm.SELECTIVE_S] + load.recompute_s,
        "send_s": per_rank(costs, costs.send_s),
        "gradient_sync_s": sums[CostTerm.SYNC_S],
        "optimizer_s": sums[CostTerm.OPTIMIZER_S] + overhead_s,
    }
    fields = {name: values.ravel().tolist() for name, values in times.items()}
    fields |= {name: _integers(values) for name, values in whole.items()}
    fields["stage"] = list(range(costs.pp)) * len(costs)
    # A search makes thousands, and Stage's own constructor takes three times as long.
    stages = map(tuple.__new__, repeat(Stage), zip(*(fields[name] for name in Stage._fields), strict=True))
    return list(zip(*[stages] * costs.pp, strict=True))


def _integers(values: Floats) -> list[int]:
    """An absurd plan can pass 2**63 bytes, which only Python's own integers hold."""
    if values.max() < 2.0**63:
        return list(values.astype(np.int64).ravel().tolist())
    return list(map(int, values.ravel().tolist()))


def _candidate(
    model: CostModel,
    strategy: Strategy,
    stages: tuple[Stage, ...],
    heaviest: int,
    pipeline_time_s: float,
    bubble_s: float,
    peak_bytes: float,
) -> Candidate:
    problem, last = model.problem, stages[heaviest]
    job, runtime = problem.job, problem.runtime
    step_time_s = pipeline_time_s + last.gradient_sync_s + last.optimizer_s
    device_s = max(step_time_s, 1e-12) * job.devices
    flops, peak_flops = problem.model_flops_per_step, problem.peak_flops_per_device_s
    evidence = model.evidence(strategy.layout)
    return Candidate(
        strategy=strategy,
        step_time_s=step_time_s,
        pipeline_time_s=pipeline_time_s,
        bubble_s=bubble_s,
        gradient_sync_s=last.gradient_sync_s,
        optimizer_s=last.optimizer_s,
        peak_memory_bytes=int(peak_bytes),
        fits=peak_bytes <= job.memory_limit_bytes,
        tokens_per_device_s=job.global_batch * job.seq_len / device_s,
        mfu=flops / device_s / peak_flops if flops and peak_flops else None,
        label=weakest(evidence.block_label, evidence.link_label),
        block_label=evidence.block_label,
        link_label=evidence.link_label,
        stages=stages,
        step_time_low_s=step_time_s / (1 + runtime.time_error),
        step_time_high_s=step_time_s * (1 + runtime.time_error),
        at_risk=peak_bytes <= job.memory_limit_bytes < peak_bytes * (1 + runtime.memory_error),
    )
