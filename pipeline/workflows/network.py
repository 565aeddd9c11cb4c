"""Looks up the links that were measured on a cluster."""

from pipeline.planning.links import Links
from pipeline.spec.errors import did_you_mean
from pipeline.store.links import clusters_with_links, load_links
from pipeline.store.store import Store


def cluster_links(store: Store, cluster: str | None, asked: bool) -> Links:
    """`asked` means that the user named the cluster, so finding nothing deserves a word."""
    if not cluster:
        return Links(())
    with store.read():
        samples = load_links(store, cluster)
        known = clusters_with_links(store) if asked and not samples else []
    if not samples:
        note = f"The cluster {cluster} has no measured links; ingest its nccl-tests output."
        return Links((), (note + did_you_mean(cluster, known),) * asked)
    from pipeline.curves.derive import derive_links

    links = Links(derive_links(samples))
    return links._replace(
        notes=(f"Using the measured {' and '.join(sorted(links.scopes))} links of {cluster}.",)
    )
