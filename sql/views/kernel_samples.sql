-- One row per timing of a single kernel, as in kernels.csv.
SELECT
    profile_id,  -- Joins profiles.
    name AS origin,  -- The name of what it came from.
    device,  -- The device's name.
    cluster,  -- The cluster's name.
    kernel,  -- copy, cast, matmul, grouped, attention, attention_backward, or a collective.
    timed.dtype,  -- The type of the kernel's inputs.
    count,  -- Products, batch x heads, or ranks.
    m,  -- Rows, the sequence length, or bytes.
    k,  -- The summed side, or the head size of queries.
    n,  -- Columns, or the head size of values.
    time_us,  -- The time of one operation.
    includes_cast,  -- The time includes the cast of the input.
    coalesce(try_cast(measured_at AS TIMESTAMP), stored_at) AS dated_at  -- When it was measured, else stored.
FROM raw.kernel_samples AS timed JOIN raw.profiles USING (profile_id)
