-- One row per distinct result of `stagewise infer`. All figures are estimates, and memory is that of the fullest device.
SELECT
    inference_id,  -- A hash of the result, so that asking twice stores once.
    stored_at,  -- When it first entered a store.
    author,  -- Who asked first.
    result ->> 'mode' AS mode,  -- inference or training.
    result ->> 'model' AS model,  -- The model's name.
    result ->> 'device' AS device,  -- The device's name.
    result ->> 'engine' AS engine,  -- Whose constants priced it.
    result ->> 'calibration' AS calibration,  -- The stored calibration that they came from, if any.
    (result ->> 'tp')::INTEGER AS tp,  -- Tensor-parallel size.
    (result ->> 'pp')::INTEGER AS pp,  -- Pipeline stages.
    (result ->> 'dp')::INTEGER AS dp,  -- Replicas.
    (result ->> 'batch')::BIGINT AS batch,  -- Sequences for each replica.
    (result ->> 'seq_len')::BIGINT AS seq_len,  -- Prompt tokens.
    (result ->> 'generate_len')::BIGINT AS generate_len,  -- New tokens.
    (result ->> 'fits')::BOOLEAN AS fits,  -- Whether it stays within the memory limit.
    (result ->> 'peak_memory_bytes')::DOUBLE AS peak_memory_bytes,  -- All that the device holds.
    (result ->> 'weight_bytes')::DOUBLE AS weight_bytes,  -- Its weights.
    (result ->> 'kv_cache_bytes')::DOUBLE AS kv_cache_bytes,  -- Its KV cache at the last token.
    (result ->> 'max_batch')::BIGINT AS max_batch,  -- The largest batch that fits.
    (result ->> 'ttft_ms')::DOUBLE AS ttft_ms,  -- Time to the first token.
    (result ->> 'tpot_ms')::DOUBLE AS tpot_ms,  -- Mean time of each later token.
    (result ->> 'total_ms')::DOUBLE AS total_ms,  -- Time for the whole batch.
    (result ->> 'step_time_s')::DOUBLE AS step_time_s,  -- In training mode, the time of a step.
    (result ->> 'tokens_per_s')::DOUBLE AS tokens_per_s,  -- New (or trained) tokens, over all replicas.
    (result ->> 'cost_per_1k_tokens')::DOUBLE AS cost_per_1k_tokens,  -- In the currency of the device's price.
    result ->> 'command' AS command,  -- The command that repeats it.
    tags,  -- From --tag.
    result,  -- The whole JSON document, a ranking included.
    CASE WHEN (result ->> 'mode') = 'inference' THEN coalesce(result ->> 'batching', 'static') END AS batching,  -- static or continuous.
    (result ->> 'concurrency')::BIGINT AS concurrency,  -- Requests in flight.
    coalesce((result ->> 'ep')::INTEGER, 1) AS ep,  -- Expert-parallel size.
    coalesce((result ->> 'attention_dp')::INTEGER, 1) AS attention_dp,  -- Attention ranks that share the experts.
    (result ->> 'devices')::BIGINT AS devices,  -- Devices in all.
    result ->> 'weight_dtype' AS weight_dtype,  -- The weights' format.
    result ->> 'kv_dtype' AS kv_dtype,  -- The KV cache's format.
    1000 * (result ->> 'cost_per_1k_tokens')::DOUBLE AS cost_per_million_tokens,  -- Of new tokens.
    result ->> 'serve_command' AS serve_command  -- The engine's command.
FROM raw.inferences
