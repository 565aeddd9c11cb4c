-- The plan with the highest predicted throughput for each model and sequence length, on each cluster and device.
-- $model: Only this model.
-- $devices: Only searches over this many devices.
-- $global_batch: Only searches with this global batch.
SELECT model, cluster, device, seq_len, devices, global_batch, best_strategy AS strategy,
    best_step_time_s AS step_time_s, best_tokens_per_device_s AS tokens_per_device_s, best_label AS label, search_id,
    model_id, lora_rank, packed_mean_len
FROM searches
WHERE best_strategy IS NOT NULL
    AND coalesce(lower($model::VARCHAR) IN (lower(model), model_id), true)
    AND coalesce(devices = $devices::INTEGER, true)
    AND coalesce(global_batch = $global_batch::BIGINT, true)
QUALIFY row_number() OVER (
    PARTITION BY model_id, cluster, device, seq_len, lora_rank, packed_mean_len
    ORDER BY best_tokens_per_device_s DESC, recency
) = 1
ORDER BY model, model_id, seq_len, tokens_per_device_s DESC, cluster, device
