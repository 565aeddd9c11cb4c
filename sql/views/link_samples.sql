-- One row per measurement of a link, as in links.csv: those of profiles, those ingested for a cluster, and those of traces.
WITH runs AS (
    FROM raw.cluster_links JOIN raw.link_runs USING (link_run_id)
), spans AS (
    SELECT cluster, op, ranks, nodes, stored_at, min(bytes) AS least_bytes, max(bytes) AS most_bytes
    FROM runs GROUP BY ALL
), samples AS (
    SELECT profile_id, name AS profile, cluster, op, ranks, nodes, bytes, time_us, assumed,
        NULL::VARCHAR AS origin, tags, stored_at, false AS superseded, NULL::VARCHAR AS trace_id
    FROM raw.profile_links JOIN raw.profiles USING (profile_id)
    UNION ALL
    SELECT NULL, NULL, cluster, op, ranks, nodes, bytes, time_us, assumed, origin, tags, stored_at, EXISTS (
        FROM spans AS later
        WHERE later.cluster = runs.cluster AND later.op = runs.op AND later.ranks = runs.ranks
            AND later.nodes = runs.nodes AND later.stored_at > runs.stored_at
            AND runs.bytes BETWEEN later.least_bytes AND later.most_bytes
    ), NULL
    FROM runs
    UNION ALL
    -- A trace's collectives share the device with the job, so they only stand in for a benchmark.
    SELECT NULL, NULL, cluster, op, ranks, nodes, bytes, time_us, assumed, origin, tags, stored_at, EXISTS (
        FROM spans WHERE (spans.cluster, spans.op, spans.ranks, spans.nodes) = (t.cluster, l.op, l.ranks, l.nodes)
    ) OR row_number() OVER (PARTITION BY cluster, op, ranks, nodes, bytes ORDER BY started_s // 3600 DESC, time_us) > 1,
        trace_id
    FROM raw.trace_links AS l JOIN raw.traces AS t USING (trace_id)
)
SELECT
    profile_id,  -- Joins profiles; NULL for a cluster's own links.
    profile,  -- The profile's name.
    cluster,  -- The cluster's name.
    op,  -- send_recv, all_reduce, all_gather, reduce_scatter or all_to_all.
    ranks,  -- Devices that take part.
    nodes,  -- Nodes that the ranks span.
    bytes,  -- The whole buffer, as nccl-tests counts it.
    time_us,  -- The time of one operation.
    assumed,  -- From a spec sheet or a tool's constants, not from a clock.
    origin,  -- The file that a cluster's links came from.
    tags,  -- The profile's tags, or those given when the links were ingested.
    stored_at,  -- When it first entered a store.
    superseded,  -- Other samples of the cluster replace it, so new searches do not use it.
    trace_id  -- Joins traces.
FROM samples
