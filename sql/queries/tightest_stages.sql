-- For a search's best candidates: the stage that is closest to the memory limit, and by how much.
-- $search = last: The search's id or name.
-- $top = 10: How many candidates.
SELECT rank, strategy, stage, round(memory_bytes / 2 ^ 30, 2) AS memory_gib,
    round((memory_limit_bytes - memory_bytes) / 2 ^ 30, 2) AS headroom_gib
FROM stages JOIN candidates USING (search_id, rank) JOIN searches USING (search_id)
WHERE search_id = $search AND rank <= $top::INTEGER
QUALIFY row_number() OVER (PARTITION BY rank ORDER BY memory_bytes DESC, stage) = 1
ORDER BY rank
