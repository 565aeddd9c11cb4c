-- The passes of blocks that got slower from one framework version to the next, by more than the spread of the
-- repeats. For one model, cluster and device it takes each version's newest profile, at the points both measured.
-- $model: Only this model.
-- $cluster: Only this cluster.
-- $versions: Only these versions, as 0.12,0.16.
-- $min_percent = 2: Leave out smaller slowdowns.
WITH newest AS (
    FROM profiles
    WHERE framework_version IS NOT NULL
        AND coalesce(list_contains(string_split($versions::VARCHAR, ','), framework_version), true)
        AND coalesce(lower($model::VARCHAR) IN (lower(model), model_id), true)
        AND ($cluster::VARCHAR IS NULL OR lower(cluster) = lower($cluster::VARCHAR))
    QUALIFY row_number() OVER (
        PARTITION BY model_id, cluster, device, dtype, attention, source = 'estimated', framework, framework_version
        ORDER BY dated_at DESC, stored_at DESC, profile_id
    ) = 1
), steps AS (
    SELECT model, cluster, device, profile_id AS new_id, framework_version AS new_version,
        lag(profile_id) OVER versions AS old_id, lag(framework_version) OVER versions AS old_version
    FROM newest
    WINDOW versions AS (
        PARTITION BY model_id, cluster, device, dtype, attention, source = 'estimated', framework
        -- By number, so that 0.9 comes before 0.10, and 0.10rc1 before 0.10.
        ORDER BY regexp_extract_all(regexp_extract(framework_version, '\d+(\.\d+)*'), '\d+')::DOUBLE[],
            NOT regexp_matches(framework_version, '(?i)\d[._-]?(a|b|rc|dev|alpha|beta|pre)\.?\d*$'),
            dated_at, framework_version
    )
), totals AS (
    -- Summed as decimals, whose sum does not depend on the order of the rows.
    SELECT new_id, block, count(*) AS points,
        [sum(a.forward_us::DECIMAL(18, 4)), sum(a.backward_us::DECIMAL(18, 4))] AS old_us,
        [sum(b.forward_us::DECIMAL(18, 4)), sum(b.backward_us::DECIMAL(18, 4))] AS new_us,
        [
            sum((a.forward_spread_us + b.forward_spread_us)::DECIMAL(18, 4)),
            sum((a.backward_spread_us + b.backward_spread_us)::DECIMAL(18, 4))
        ] AS spread_us
    FROM (FROM steps JOIN cost_curves ON profile_id = old_id) AS a
    JOIN (SELECT profile_id AS new_id, * FROM cost_curves) AS b
        USING (new_id, block, tp, sp, cp, ep, etp, micro_batch, seq_len)
    WHERE a.forward_us IS NOT NULL AND b.forward_us IS NOT NULL
    GROUP BY new_id, block
)
SELECT model, cluster, device, old_version, new_version, block, pass, points,
    round(100 * (new_us[side] / old_us[side] - 1), 2) AS slower_percent
FROM steps JOIN totals USING (new_id), (VALUES (1, 'forward'), (2, 'backward')) AS passes (side, pass)
WHERE old_us[side] > 0 AND new_us[side] - old_us[side] > spread_us[side]
    AND slower_percent >= $min_percent::DOUBLE
ORDER BY slower_percent DESC, model, cluster, device, new_version, block, pass, new_id
