-- One row per timing of a single kernel: those of kernels.csv, and the median of each shape in a trace.
WITH dated_traces AS (
    -- The ranks of one job share a date, so that they count as repeats.
    SELECT trace_id, name, device, cluster,
        max(stored_at) OVER (PARTITION BY name, cluster, started_s::BIGINT // 3600) AS dated_at
    FROM raw.traces
), timings AS (
    SELECT timed.*, name, device, cluster, coalesce(try_cast(measured_at AS TIMESTAMP), stored_at) AS dated_at
    FROM raw.kernel_samples AS timed JOIN raw.profiles USING (profile_id)
    UNION ALL BY NAME
    FROM raw.trace_samples JOIN dated_traces USING (trace_id)
)
SELECT
    profile_id,  -- Joins profiles; NULL for a trace's.
    name AS origin,  -- The name of what it came from.
    device,  -- The device's name.
    cluster,  -- The cluster's name.
    kernel,  -- copy, cast, matmul, grouped, attention, attention_backward, or a collective.
    dtype,  -- The type of the kernel's inputs.
    count,  -- Products, batch x heads, or ranks.
    m,  -- Rows, the sequence length, or bytes.
    k,  -- The summed side, or the head size of queries.
    n,  -- Columns, or the head size of values.
    time_us,  -- The time of one operation.
    includes_cast,  -- The time includes the cast of the input.
    dated_at  -- When it was measured, else stored.
FROM timings
