-- One row per search, with its inputs and its best candidate. Names from its profile follow later corrections.
SELECT
    s.search_id,  -- Random, and unique across stores.
    s.name,  -- Optional, and not unique.
    s.created_at::TIMESTAMP AS created_at,  -- When it ran.
    row_number() OVER (
        ORDER BY s.created_at::TIMESTAMP DESC, s.stored_at DESC, s.search_id
    ) AS recency,  -- 1 for the newest search, which commands call last.
    s.author,  -- Who ran it.
    s.profile_id,  -- Joins profiles.
    p.name AS profile,  -- The profile's name.
    p.model,  -- The model's name.
    p.source,  -- The profile's source: measured, imported or estimated.
    p.device,  -- The device's name.
    CASE WHEN (s.options ->> 'cluster') IS NULL AND s.cluster IS NOT DISTINCT FROM (s.profile ->> 'cluster')
        THEN p.cluster ELSE coalesce(s.cluster, p.cluster) END AS cluster,  -- As given with --cluster, else the profile's.
    p.framework,  -- The training framework.
    p.framework_version,  -- The framework's version.
    map_concat(p.tags, coalesce(s.tags, MAP {})) AS tags,  -- Its own tags over its profile's.
    (s.job ->> 'nodes')::INTEGER AS nodes,  -- Number of nodes.
    (s.job ->> 'devices_per_node')::INTEGER AS devices_per_node,  -- Devices in each node.
    (s.job ->> 'nodes')::INTEGER * (s.job ->> 'devices_per_node')::INTEGER AS devices,  -- Devices in all.
    (s.job ->> 'global_batch')::BIGINT AS global_batch,  -- Sequences per step.
    (s.job ->> 'seq_len')::BIGINT AS seq_len,  -- Tokens in a whole sequence.
    (s.job ->> 'memory_limit_bytes')::BIGINT AS memory_limit_bytes,  -- The budget of each device.
    (s.job ->> '$.target.framework') || '@' || (s.job ->> '$.target.version') AS target,  -- What the plans must launch on.
    s.calibration,  -- The name of the calibration applied.
    s.cost_model_version,  -- Rises whenever a release prices the same inputs differently.
    s.options,  -- What the user gave, by option name.
    s.space,  -- What the search was allowed to try.
    s.runtime,  -- The cost model's constants, with the calibration applied.
    s.notes,  -- What was assumed or left out.
    s.search_seconds,  -- Enumeration and DP, without start-up and storing.
    s.candidates,  -- Its rows in candidates.
    s.rejections,  -- Its rows in rejections.
    best.strategy AS best_strategy,  -- The first candidate's short name; NULL if nothing fit.
    best.step_time_s AS best_step_time_s,  -- Its predicted step time.
    best.peak_memory_bytes AS best_peak_memory_bytes,  -- Its peak memory.
    best.tokens_per_device_s AS best_tokens_per_device_s,  -- Its throughput.
    best.mfu AS best_mfu,  -- Its MFU.
    best.label AS best_label,  -- The weakest evidence that it rests on.
    p.model_id,  -- The same for models of the same sizes, whatever their names.
    best.days,  -- The days that it takes for --tokens.
    best.device_hours,  -- The same in device-hours.
    best.cost,  -- Their cost at --price.
    s.budget,  -- The tokens, price, goodput and deadline.
    (SELECT min(rank) FROM raw.candidates AS c WHERE c.search_id = s.search_id AND recommended)
        AS recommended_rank,  -- The candidate to launch.
    (s.job ->> '$.training.lora_rank')::INTEGER AS lora_rank,  -- NULL where every weight is trained.
    (s.job ->> '$.training.packed_mean_len')::BIGINT AS packed_mean_len  -- The mean length of packed documents.
FROM raw.searches AS s
JOIN main.profiles AS p ON p.profile_id = s.profile_id
LEFT JOIN (FROM main.candidates WHERE rank = 1) AS best ON best.search_id = s.search_id
