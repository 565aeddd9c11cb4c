-- One row per measured inference run.
SELECT
    inference_run_id,  -- A hash of the row, so that ingesting twice stores once.
    stored_at,  -- When it first entered a store.
    origin,  -- The file that it came from.
    source,  -- Who measured it.
    setup ->> 'engine' AS engine,  -- The serving engine.
    setup ->> 'device' AS device,  -- The device's name.
    setup ->> 'model' AS model,  -- The model's name.
    setup ->> 'dtype' AS dtype,  -- The weights' type.
    (setup ->> 'tp')::BIGINT AS tp,  -- Tensor-parallel size.
    (setup ->> 'pp')::BIGINT AS pp,  -- Pipeline stages.
    (setup ->> 'batch')::BIGINT AS batch,  -- Sequences in the static batch.
    (setup ->> 'input_len')::BIGINT AS input_len,  -- Prompt tokens.
    (setup ->> 'output_len')::BIGINT AS output_len,  -- New tokens.
    ttft_ms,  -- Measured time to the first token.
    tpot_ms,  -- Measured mean time of each later token.
    total_ms,  -- Measured time for the whole batch.
    note,  -- For people; no prediction reads it.
    CASE WHEN (setup ->> 'is_continuous')::BOOLEAN THEN 'continuous' ELSE 'static' END AS batching,  -- static or continuous.
    (setup ->> 'concurrency')::BIGINT AS concurrency,  -- Requests in flight; empty offline.
    (setup ->> 'ep')::BIGINT AS ep,  -- Expert-parallel size.
    (setup ->> 'attention_dp')::BIGINT AS attention_dp,  -- Attention ranks that share the experts.
    (setup ->> 'devices')::BIGINT AS devices,  -- Devices in all.
    setup ->> 'engine_version' AS engine_version,  -- The engine's version.
    setup ->> 'weight_dtype' AS weight_dtype,  -- The weights' format.
    setup ->> 'kv_dtype' AS kv_dtype,  -- The KV cache's format.
    output_tokens_per_s  -- Measured new tokens, over all devices.
FROM raw.inference_runs
