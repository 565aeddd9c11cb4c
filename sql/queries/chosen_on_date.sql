-- What each search of a day, month or year ranked first, who ran it, and from which profile and cost model.
-- $date: As 2026-03-01, 2026-03 or 2026, in UTC. Without it, the day of the newest search.
-- $model: Only this model.
WITH period AS (
    SELECT CASE
        WHEN $date::VARCHAR IS NULL THEN (SELECT strftime(max(created_at), '%Y-%m-%d') FROM searches)
        WHEN regexp_full_match($date::VARCHAR, '\d{4}(-\d\d){0,2}')
            AND try_cast(left($date::VARCHAR || '-01-01', 10) AS DATE) IS NOT NULL THEN $date::VARCHAR
        ELSE error('write the date as 2026-03-01, 2026-03 or 2026')
    END AS prefix
)
SELECT search_id, created_at, author, model, cluster, devices, global_batch, best_strategy AS strategy,
    best_step_time_s AS step_time_s, profile, profile_id, calibration, cost_model_version
FROM searches, period
WHERE starts_with(strftime(created_at, '%Y-%m-%d'), prefix)
    AND coalesce(lower($model::VARCHAR) IN (lower(model), model_id), true)
ORDER BY recency DESC
