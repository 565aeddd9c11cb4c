-- One row per layout that a search tried and rejected.
SELECT
    search_id,  -- Joins searches.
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
    reason,  -- A short code to group by, such as memory or batch.
    detail,  -- The reason in words.
    needed_bytes  -- For memory: no split of this layout needs less.
FROM raw.rejections
