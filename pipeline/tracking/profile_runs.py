"""A profile as a run. Its main curves are metrics, which the UI charts, and all of them are artifacts."""

from collections import defaultdict
from itertools import islice

from pipeline.report.curves import block_row, link_row
from pipeline.spec.curves import Curves
from pipeline.spec.profile import LAYER_ROLES, ProfileInfo
from pipeline.store.profiles import StoredProfile
from pipeline.tracking.records import Metric, RunRecord
from pipeline.tracking.search_runs import as_csv, origin_tags

_MOST_CURVES = 24
"""Of layers, and of links. Each is a column in the experiment's table, and an estimate has thousands."""


def profile_record(profile: StoredProfile, curves: Curves) -> RunRecord:
    info = profile.info
    tables = {"block_curves.csv": lambda: as_csv([block_row(point) for point in curves.blocks])}
    if curves.links:
        tables["link_curves.csv"] = lambda: as_csv([link_row(point) for point in curves.links])
    return RunRecord(
        kind="profile",
        key=profile.profile_id,
        model=info.model,
        name=f"profile {info.name}",
        started_at=profile.stored_at,
        params={"blocks": ", ".join(f"{b.count} {b.name}" for b in info.blocks), "attention": info.attention},
        metrics=_first(_layer_curves(info, curves)) | _first(_link_curves(curves)),
        tags=origin_tags(info)
        | {
            "profile_id": profile.profile_id,
            "measured_at": info.measured_at,
            "command": info.command,
            "notes": "\n".join(info.notes) or None,
        },
        artifacts=tables,
    )


def _layer_curves(info: ProfileInfo, curves: Curves) -> dict[str, dict[int, float]]:
    """The step is the micro-batch."""
    layers = {block.name for block in info.blocks if block.role in LAYER_ROLES}
    series: dict[str, dict[int, float]] = defaultdict(dict)
    # The plainest shardings first, since only the first curves become metrics.
    for point in sorted(
        curves.blocks, key=lambda point: (point.sharding.cp, point.sharding.ep, point.sharding.tp)
    ):
        if point.cost and point.block in layers:
            for name in ("forward_us", "backward_us", "activation_bytes"):
                key = f"{point.block}/{point.sharding.describe()} seq{point.seq_len}/{name}"
                series[key][point.micro_batch] = getattr(point.cost, name)
    return series


def _link_curves(curves: Curves) -> dict[str, dict[int, float]]:
    """The step is the size in bytes."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for point in sorted(curves.links, key=lambda point: point.ranks):
        series[f"links/{point.op} ranks{point.ranks} nodes{point.nodes} time_us"][point.bytes] = point.time_us
    return series


def _first(series: dict[str, dict[int, float]]) -> dict[str, Metric]:
    return dict(islice(series.items(), _MOST_CURVES))
