"""The textbook search, as a yardstick: a plain-Python DP over (stage, first layer, last layer) per layout.

It does less than ours: no or full recompute, the slowest stage as its only aim, and no leaner splits.
"""

from itertools import groupby
from math import inf

from pipeline.search.cost import price
from pipeline.search.cost_model import CostModel
from pipeline.search.frontier import Frontier
from pipeline.search.layout_costs import CostTerm, Total
from pipeline.search.layouts import Layouts
from pipeline.spec.problem import Space
from pipeline.spec.strategy import Strategy


def cubic_search(problem, **pins):
    """The best step time that it finds for a model with one kind of layer."""
    model, best_s = CostModel(problem), inf
    everything = Frontier(model, Layouts(model, Space(vpp=(1,), **pins)), lazy=False).rest()
    legal = sorted(everything, key=lambda layout: layout.pp)
    for layouts in (list(group) for _, group in groupby(legal, key=lambda layout: layout.pp)):
        costs = model.costs(layouts)
        for row, layout in enumerate(layouts):
            for full in (False, True):
                split = _split(costs, row, full, problem.job.memory_limit_bytes)
                if split:
                    found = price(problem, Strategy(layout, split, (max(split) * full,) * layout.pp))
                    best_s = min(best_s, found.step_time_s if found.fits else inf)
    return best_s


def _split(costs, row, full, limit_bytes):
    layers, figure, layer = costs.chain.layers, costs.terms[row, 0].tolist(), costs.totals[row, 0].tolist()
    dropped = full * figure[CostTerm.DROPPED_BYTES]
    layer_s = layer[Total.TIME_S] + full * figure[CostTerm.FORWARD_S]
    best = {0: (0.0, ())}
    for stage, pinned in enumerate(costs.pinned_totals[row].tolist()):
        held = float(costs.in_flight[row, stage, 0, 0])
        fixed = pinned[Total.STATE_BYTES] + held * pinned[Total.ACTIVATION_BYTES] + dropped
        fixed += max(figure[CostTerm.WORKSPACE_BYTES], float(costs.pinned_peaks.workspace_bytes[row, stage]))
        each = layer[Total.STATE_BYTES] + held * (layer[Total.ACTIVATION_BYTES] - dropped)
        reached = {}
        for start, (slowest_s, split) in best.items():
            for end in range(start + 1, layers + 1):
                time_s = max(slowest_s, pinned[Total.TIME_S] + (end - start) * layer_s)
                if fixed + (end - start) * each <= limit_bytes and time_s < reached.get(end, (inf,))[0]:
                    reached[end] = (time_s, (*split, end - start))
        best = reached
    return best.get(layers, (inf, None))[1]
