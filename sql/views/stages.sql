-- One row per pipeline rank of a candidate. Memory is per device.
SELECT
    search_id,  -- With rank, joins candidates.
    rank,  -- The candidate's rank.
    stage,  -- The pipeline rank, from 0.
    layers,  -- Its decoder layers.
    recompute_layers,  -- How many of them are rerun.
    forward_s + backward_s + recompute_s + send_s AS time_s,  -- Per micro-batch: the sum of the next four.
    forward_s,  -- Forward passes.
    backward_s,  -- Backward passes.
    recompute_s,  -- Recomputed forward passes.
    send_s,  -- Sends to both neighbours.
    gradient_sync_s,  -- Per step: gradient and parameter traffic that is not hidden.
    optimizer_s,  -- Per step: the optimizer.
    weight_bytes + gradient_bytes + optimizer_bytes + activation_bytes + recompute_bytes
        + workspace_bytes AS memory_bytes,  -- At the peak: the sum of the next six.
    weight_bytes,  -- Parameters.
    gradient_bytes,  -- Gradients.
    optimizer_bytes,  -- Optimizer state.
    activation_bytes,  -- Saved activations of the micro-batches in flight.
    recompute_bytes,  -- The working set of recompute.
    workspace_bytes  -- Needed briefly while a block runs.
FROM raw.stages
