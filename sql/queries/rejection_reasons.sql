-- Why a search rejected layouts: how many for each reason, with an example. Memory is a lower bound, unless nothing fit.
-- $search = last: The search's id or name.
-- $tp: Only layouts with this tp.
-- $pp: Only layouts with this pp.
SELECT reason, count(*) AS layouts, round(min(needed_bytes) / 2 ^ 30, 2) AS least_needed_gib,
    first(detail ORDER BY needed_bytes, detail) AS example
FROM rejections
WHERE search_id = $search AND coalesce(tp = $tp::INTEGER, true) AND coalesce(pp = $pp::INTEGER, true)
GROUP BY reason
ORDER BY layouts DESC, reason
