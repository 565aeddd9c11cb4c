"""Torch's own pipeline schedules, and a plain replay of them that shares no code with the product."""

from functools import cache
from unittest.mock import Mock

import pytest

TORCH_NAMES = {
    "1f1b": "1F1B",
    "interleaved-1f1b": "Interleaved1F1B",
    "zb-1p": "InterleavedZeroBubble",
    "zb-v": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
_KINDS = {"F": "forward", "B": "backward", "I": "input", "W": "weight"}


def _actions(name, pp, vpp, micro_batches):
    visualizer = pytest.importorskip("torch.distributed.pipelining._schedule_visualizer")
    if name == "1f1b":
        return visualizer.get_schedule_ops(TORCH_NAMES[name], pp, micro_batches, vpp)
    # The visualizer asks for two chunks a rank, which the schedule itself does not need.
    stage = Mock(group_size=pp, group_rank=0, num_stages=pp * vpp, stage_index=0, submod=None)
    return visualizer.get_schedule_class(TORCH_NAMES[name])(
        [stage] * vpp, micro_batches
    ).pipeline_order.values()


@cache
def torch_order(name, pp, vpp, micro_batches):
    """For each rank, its passes as (kind, micro-batch, chunk)."""
    ranks = []
    for actions in _actions(name, pp, vpp, micro_batches):
        parts = [part for action in actions if action for part in action.sub_actions or [action]]
        ranks.append(
            [
                (_KINDS[part.computation_type.value], part.microbatch_index, part.stage_index)
                for part in parts
                if part.computation_type.value in _KINDS
            ]
        )
    if name == "1f1b" and max(batch for _, batch, _ in ranks[-1]) == micro_batches:
        # Torch lists the last rank's forward passes from 1, though it runs them from 0.
        ranks[-1] = [(kind, batch - (kind == "forward"), chunk) for kind, batch, chunk in ranks[-1]]
    return ranks


def replayed_s(order, forward_s, input_s, weight_s):
    """The times are per chunk."""
    queues, clocks, ended = [list(reversed(passes)) for passes in order], [0.0] * len(order), {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                kind, batch, chunk = queue[-1]
                way = kind if kind in ("forward", "weight") else "back"
                feeder = (way, batch, chunk - 1 if kind == "forward" else chunk + 1)
                waits = kind != "weight" and 0 <= feeder[2] < len(forward_s)
                if waits and feeder not in ended:
                    break
                length_s = forward_s[chunk] * (kind == "forward") + input_s[chunk] * (way == "back")
                length_s += weight_s[chunk] * (kind in ("backward", "weight"))
                clocks[rank] = max(clocks[rank], ended[feeder] if waits else 0) + length_s
                ended[way, batch, chunk] = clocks[rank]
                queue.pop()
    return max(clocks)


def peaks(order, saved):
    """For each rank, the most that it holds, where a chunk keeps `saved` until its weight gradients."""
    found = []
    for passes in order:
        held = peak = 0
        for kind, _, chunk in passes:
            held += saved[chunk] * {"forward": 1, "input": 0}.get(kind, -1)
            peak = max(peak, held)
        found.append(peak)
    return found
