-- The links measured for each cluster that new searches use: the least time, and the best bytes per second
-- (nccl-tests' algbw).
-- $cluster: Only this cluster.
SELECT cluster, op, ranks, nodes, count(*) AS samples, min(time_us) AS latency_us,
    round(max(bytes / time_us) / 1e3, 2) AS best_gb_per_s, max(stored_at)::DATE AS stored_on
FROM link_samples
WHERE profile_id IS NULL AND NOT superseded AND coalesce(lower(cluster) = lower($cluster::VARCHAR), true)
GROUP BY cluster, op, ranks, nodes
ORDER BY cluster, op, nodes, ranks
