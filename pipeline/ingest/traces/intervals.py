"""Unions of time intervals. Every function takes them in the order of their starts."""

import numpy as np

from pipeline.ingest.traces.events import Floats, Mask


def union(start: Floats, end: Floats) -> tuple[Floats, Floats]:
    """The same time, as intervals that do not overlap."""
    if not start.size:
        return start, end
    reach = np.maximum.accumulate(end)
    opens = np.concatenate(([True], start[1:] > reach[:-1]))
    return start[opens], reach[np.roll(opens, -1)]


def covered(start: Floats, end: Floats) -> float:
    first, last = union(start, end)
    return float((last - first).sum())


def inside(moments: Floats, start: Floats, end: Floats) -> Mask:
    first, last = union(start, end)
    if not first.size:
        return np.zeros(moments.size, np.bool_)
    place = np.searchsorted(first, moments, "right") - 1
    return np.asarray((place >= 0) & (moments < last[place]))


def uncovered(low: Floats, high: Floats, first: Floats, last: Floats) -> Floats:
    """For each interval from `low` to `high`, the time in it that a union of intervals leaves free."""
    if not low.size:
        return low
    near = slice(max(int(np.searchsorted(first, low[0])) - 1, 0), int(np.searchsorted(first, high.max())) + 1)
    first, last = first[near], last[near]
    total = np.cumsum(last - first)
    edges = np.column_stack((first, last)).ravel()
    so_far = np.column_stack((total - (last - first), total)).ravel()
    return np.asarray(high - low - (np.interp(high, edges, so_far) - np.interp(low, edges, so_far)))
