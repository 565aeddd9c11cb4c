"""Finds the kernel timings that the store holds of a device."""

from typing import NamedTuple

from pipeline.spec.rates import KernelSample
from pipeline.store.rows import select_ids
from pipeline.store.store import Store


class StoredKernels(NamedTuple):
    origin: str
    samples: tuple[KernelSample, ...]


def load_kernels(store: Store, device: str | None, cluster: str | None) -> StoredKernels | None:
    """The newest timings of the device, the cluster's own first. Another cluster's serve only a job that
    names none, since a cluster may cap its devices' power. Without a device, the cluster's newest.

    A trace serves only its own cluster, and only where that has no profile of kernels.
    """
    query = f"""
        WITH timings AS (
            FROM main.kernel_samples
            WHERE CASE WHEN $device IS NULL THEN cluster = $cluster
                ELSE lower(device) = lower($device) AND coalesce(cluster = $cluster, true) END
                AND (profile_id IS NOT NULL OR cluster = $cluster)
        )
        SELECT origin, {", ".join(KernelSample._fields)} FROM timings
        QUALIFY rank() OVER (ORDER BY cluster IS DISTINCT FROM $cluster, profile_id IS NULL, dated_at DESC,
                             profile_id, origin) = 1
        ORDER BY ALL
    """
    with store.read() as connection:
        rows = connection.execute(query, {"device": device, "cluster": cluster}).fetchall()
    return StoredKernels(rows[0][0], tuple(KernelSample(*row[1:]) for row in rows)) if rows else None


def clusters_with_kernels(store: Store) -> list[str]:
    with store.read() as connection:
        return select_ids(connection, "SELECT cluster FROM main.kernel_samples")
