"""Compares what was measured on clusters: their links, and their devices' kernel rates."""

from collections.abc import Sequence

from pipeline.history.comparison import Comparison, Side
from pipeline.history.profiles import link_series, prominence
from pipeline.spec.errors import did_you_mean
from pipeline.store.links import clusters_with_links
from pipeline.store.names import UnknownName
from pipeline.store.store import Store
from pipeline.workflows.network import cluster_links


def match_cluster(store: Store, reference: str) -> tuple[str, ...]:
    known = clusters_with_links(store)
    if reference not in known:
        raise UnknownName(
            f"No cluster {reference!r} has measured links or kernels.{did_you_mean(reference, known)} "
            "Ingest its nccl-tests output or a trace with --cluster."
        )
    return ()


def compare_clusters(store: Store, references: Sequence[str]) -> list[Comparison]:
    first, *others = (Side(name, name, cluster_links(store, name, asked=False).points) for name in references)
    return [_two_clusters(first, other) for other in others]


def _two_clusters(before: Side, after: Side) -> Comparison:
    notes: list[str] = []
    series = sorted(link_series(before.links, after.links, notes), key=prominence)
    return Comparison("clusters", before, after, (), tuple(series), notes=tuple(notes))
