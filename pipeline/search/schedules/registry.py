"""Every schedule, by the name that a layout gives it."""

from functools import lru_cache

from pipeline.search.schedules.base import Schedule
from pipeline.search.schedules.one_f_one_b import Interleaved, OneFOneB
from pipeline.search.schedules.zero_bubble import DualPipeV, ZeroBubble, ZeroBubbleV
from pipeline.spec.schedule import INTERLEAVED, ONE_F_ONE_B, name_of
from pipeline.spec.strategy import Layout

_SCHEDULES: dict[str, type[Schedule]] = {
    ONE_F_ONE_B: OneFOneB,
    INTERLEAVED: Interleaved,
    ZeroBubble.family: ZeroBubble,
    ZeroBubbleV.family: ZeroBubbleV,
    DualPipeV.family: DualPipeV,
}


def schedule_of(layout: Layout) -> Schedule:
    return find_schedule(layout.schedule, layout.pp, layout.vpp)


@lru_cache(maxsize=1024)
def find_schedule(family: str, pp: int, vpp: int) -> Schedule:
    return _SCHEDULES[name_of(family, vpp)](pp, vpp)
