-- A search's candidates that no other beats in both time and memory, fastest first.
-- $search = last: The search's id or name.
SELECT rank, strategy, step_time_s, round(peak_memory_bytes / 2 ^ 30, 2) AS peak_memory_gib, label
FROM candidates
WHERE search_id = $search AND pareto
ORDER BY rank
