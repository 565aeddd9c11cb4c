-- One row per candidate of a search. Its columns are the keys of a candidate in --json; its stages are in stages.
SELECT
    search_id,  -- Joins searches.
    rank,  -- 1 is the best.
    strategy,  -- The plan's short name.
    tp,  -- Tensor-parallel size.
    sp,  -- Sequence parallelism.
    cp,  -- Context-parallel size.
    ep,  -- Expert-parallel size.
    etp,  -- Tensor-parallel size of the experts.
    pp,  -- Pipeline stages.
    vpp,  -- Interleaved chunks per stage.
    if(schedule = '1f1b' AND vpp > 1, 'interleaved-1f1b', schedule) AS schedule,  -- As --schedule names it.
    dp,  -- Data-parallel size.
    dp_shard,  -- Replicas in one sharding group; NULL is all.
    micro_batch,  -- Sequences per micro-batch.
    zero,  -- ZeRO stage.
    selective,  -- Selective recompute.
    overlap,  -- Traffic runs beside the compute.
    tp_overlap,  -- Overlap of tp traffic; NULL follows overlap.
    ep_overlap,  -- Overlap of expert traffic.
    dispatcher,  -- How tokens reach their experts.
    recompute_modules,  -- What selective covers; empty means core_attn.
    offload,  -- What the host keeps.
    layers_per_stage,  -- Decoder layers on each pipeline rank.
    layers_per_chunk,  -- Decoder layers in each chunk, in model order.
    recompute,  -- As --recompute spells it.
    recompute_layers,  -- Layers rerun on each rank, over all its chunks.
    step_time_s,  -- Predicted: pipeline_time_s + gradient_sync_s + optimizer_s.
    step_time_low_s,  -- The low end of the prediction's range.
    step_time_high_s,  -- Its high end.
    pipeline_time_s,  -- All micro-batches, forward and backward.
    bubble_s,  -- The part of pipeline_time_s in which even the slowest stage waits.
    gradient_sync_s,  -- Gradient and parameter traffic that overlap does not hide.
    optimizer_s,  -- The optimizer step.
    peak_memory_bytes,  -- On a device of the fullest stage.
    fits,  -- Within the search's memory limit.
    at_risk,  -- It fits by less than the error of the memory model.
    tokens_per_device_s,  -- Throughput.
    mfu,  -- Model FLOPs utilisation, from 0 to 1; NULL without a model shape.
    label,  -- The weakest evidence used: measured, interpolated, extrapolated or estimated.
    block_label,  -- The same for the blocks alone.
    link_label,  -- The same for the links alone.
    leaner,  -- 0 for a layout's fastest split, then 1 to 4 for splits that need less memory.
    pareto,  -- On the Pareto front of time and memory.
    tie,  -- Too close to the best to be told apart from it.
    recommended,  -- The one to launch, of those that tie.
    hours AS device_hours,  -- For the search's --tokens, at its --goodput.
    hours / 24 / devices AS days,  -- The same run's length.
    hours * price AS cost  -- Its cost at the search's --price.
FROM (
    SELECT c.*, (s.job ->> 'nodes')::INTEGER * (s.job ->> 'devices_per_node')::INTEGER AS devices,
        (s.budget ->> 'tokens')::DOUBLE / (s.budget ->> 'goodput')::DOUBLE / c.tokens_per_device_s / 3600 AS hours,
        (s.budget ->> 'price_per_device_hour')::DOUBLE AS price
    FROM raw.candidates AS c JOIN raw.searches AS s USING (search_id)
)
