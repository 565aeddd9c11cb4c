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
    note  -- For people; no prediction reads it.
FROM raw.inference_runs
