"""Compares what was measured on clusters: their links, and their devices' kernel rates."""

from collections.abc import Sequence

from pipeline.history.comparison import Comparison, Side
from pipeline.history.environment import differences, facts
from pipeline.history.kernels import kernel_series
from pipeline.history.profiles import link_series, prominence
from pipeline.spec.curves import LinkPoint
from pipeline.spec.errors import did_you_mean
from pipeline.spec.trace import LARGE_MESSAGE_BYTES
from pipeline.store.kernels import StoredKernels, clusters_with_kernels, load_kernels
from pipeline.store.links import clusters_with_links, load_links
from pipeline.store.names import UnknownName
from pipeline.store.store import Store


def match_cluster(store: Store, reference: str) -> tuple[str, ...]:
    known = {*clusters_with_links(store), *clusters_with_kernels(store)}
    if reference not in known:
        raise UnknownName(
            f"No cluster {reference!r} has measured links or kernels.{did_you_mean(reference, known)} "
            "Ingest its nccl-tests output or a trace with --cluster."
        )
    return ()


def compare_clusters(store: Store, references: Sequence[str]) -> list[Comparison]:
    """With the links and the kernel timings that an estimate for each would use."""
    with store.read():
        first, *others = (
            (
                Side(name, name, _links(store, name)),
                load_kernels(store, None, name),
            )
            for name in references
        )
    return [_two_clusters(*first, *other) for other in others]


def _links(store: Store, cluster: str) -> tuple[LinkPoint, ...]:
    """Without a trace's small messages: in a running job, their time is mostly chance."""
    from pipeline.curves.derive import derive_links

    samples = load_links(store, cluster, LARGE_MESSAGE_BYTES)
    return derive_links(samples) if samples else ()


def _two_clusters(
    before: Side, old: StoredKernels | None, after: Side, new: StoredKernels | None
) -> Comparison:
    notes: list[str] = []
    series = list(link_series(before.links, after.links, notes))
    if old and new:
        series += kernel_series(old.samples, new.samples, notes)
    elif old or new:
        lacking = (after if old else before).name
        notes.append(
            f"{lacking} has no kernel rates. Run stagewise profile --kernels, or ingest a trace with shapes, "
            f"with --cluster {lacking}."
        )
    stated = (facts({"kernels timed by": each.origin if each else None}) for each in (old, new))
    in_order = tuple(sorted(series, key=prominence))
    return Comparison("clusters", before, after, differences(*stated), in_order, notes=tuple(notes))
