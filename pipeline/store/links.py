"""A cluster's measured links, from nccl-tests and the like."""

from collections.abc import Mapping, Sequence

from pipeline.spec.errors import InputError
from pipeline.spec.profile import LinkSample
from pipeline.store.labels import Outcome, relabel
from pipeline.store.profile_id import id_of_link_run
from pipeline.store.rows import insert_list, insert_records, select_ids, select_records
from pipeline.store.store import Store


def save_links(
    store: Store,
    cluster: str,
    samples: Sequence[LinkSample],
    origin: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> tuple[str, Outcome]:
    """Store one run's samples once; `origin` names their file. Returns their id and what happened.

    Runs saved in one transaction are repeats. A later one replaces them over the sizes it covers.
    """
    if not cluster.strip():
        raise InputError("Measured links belong to a cluster: give its name with --cluster.")
    link_run_id = id_of_link_run(samples)
    with store.write() as connection:
        query = "SELECT cluster, tags FROM raw.link_runs WHERE link_run_id = ?"
        for before in select_records(connection, query, [link_run_id]):
            after = {"cluster": cluster, "tags": {**before["tags"], **(tags or {})}}
            return link_run_id, relabel(connection, "raw.link_runs", before, after, link_run_id=link_run_id)
        # now() stands still during a transaction.
        [(stored_at,)] = connection.execute("SELECT make_timestamp(epoch_us(now()))").fetchall()
        run = {"link_run_id": link_run_id, "stored_at": stored_at, "cluster": cluster, "origin": origin}
        insert_records(connection, "raw.link_runs", [run | {"tags": tags or {}}])
        insert_list(connection, "raw.cluster_links", LinkSample._fields, samples, link_run_id=link_run_id)
    return link_run_id, Outcome("stored")


def load_links(store: Store, cluster: str, least_traced_bytes: int = 0) -> tuple[LinkSample, ...]:
    """The cluster's samples that no later run has replaced; empty if it has none."""
    query = f"""
        SELECT {", ".join(LinkSample._fields)} FROM main.link_samples
        WHERE cluster = ? AND profile_id IS NULL AND NOT superseded AND (trace_id IS NULL OR bytes >= ?)
        ORDER BY ALL
    """
    with store.read() as connection:
        return tuple(
            map(LinkSample._make, connection.execute(query, [cluster, least_traced_bytes]).fetchall())
        )


def clusters_with_links(store: Store) -> list[str]:
    with store.read() as connection:
        return select_ids(connection, "SELECT cluster FROM main.link_samples WHERE profile_id IS NULL")
