-- Each measured run beside the prediction for the candidate that it carried out. Errors above 0 were too high.
-- $search: Only the runs of this search.
-- $cluster: Only the runs on this cluster.
SELECT coalesce(r.name, r.origin) AS run, r.search_id || ':' || r.rank AS candidate, c.strategy, r.status,
    round(c.step_time_s, 4) AS predicted_s, round(r.step_time_s, 4) AS measured_s,
    round(100 * (c.step_time_s / r.step_time_s - 1), 1) AS error_percent,
    round(c.peak_memory_bytes / 2 ^ 30, 2) AS predicted_gib,
    -- A candidate's memory is allocated memory, so no other counter is set beside it.
    round(CASE WHEN coalesce(r.memory_kind, 'allocated') = 'allocated' THEN r.peak_memory_gib END, 2) AS measured_gib
FROM measured_runs AS r
JOIN candidates AS c USING (search_id, rank)
JOIN searches AS s USING (search_id)
WHERE coalesce(r.search_id = $search::VARCHAR, true)
    AND ($cluster::VARCHAR IS NULL OR coalesce(r.cluster, s.cluster) = $cluster::VARCHAR)
ORDER BY r.stored_at, r.run_id
