-- One row per measured training run, from a runs file or a log. NULL means that the file did not state it.
SELECT
    r.run_id,  -- A hash of what the file says, so the same in every store.
    r.name,  -- A log's file name, or as given with --name.
    r.stored_at,  -- When it first entered a store.
    r.origin,  -- The file, and for a table the line.
    r.source,  -- Who measured it.
    r.sweep,  -- Runs of one sweep can be ranked against each other.
    r.model,  -- The model's name.
    r.cluster,  -- The cluster's name.
    r.device,  -- The device's name.
    r.framework,  -- The training framework.
    r.framework_version,  -- The framework's version.
    r.tags,  -- As given with --tag.
    (r.setup ->> 'devices')::BIGINT AS devices,  -- Devices in all.
    r.devices_per_node,  -- Devices in each node.
    coalesce(r.shape ->> 'layers', r.setup ->> '$.widths.layers')::BIGINT AS layers,  -- Decoder layers.
    coalesce(r.shape ->> 'hidden', r.setup ->> '$.widths.hidden')::BIGINT AS hidden,  -- The model's width.
    coalesce(r.shape ->> 'vocab', r.setup ->> '$.widths.vocab')::BIGINT AS vocab,  -- From a log, as padded.
    (r.setup ->> 'seq_len')::BIGINT AS seq_len,  -- Tokens in a whole sequence.
    (r.setup ->> 'global_batch')::BIGINT AS global_batch,  -- Sequences per step.
    (r.setup ->> 'micro_batch')::BIGINT AS micro_batch,  -- Sequences per micro-batch.
    (r.setup ->> 'tp')::BIGINT AS tp,  -- Tensor-parallel size.
    (r.setup ->> 'sp')::BOOLEAN AS sp,  -- Sequence parallelism.
    (r.setup ->> 'cp')::BIGINT AS cp,  -- Context-parallel size.
    (r.setup ->> 'ep')::BIGINT AS ep,  -- Expert-parallel size.
    (r.setup ->> 'etp')::BIGINT AS etp,  -- Tensor-parallel size of the experts.
    (r.setup ->> 'pp')::BIGINT AS pp,  -- Pipeline stages.
    (r.setup ->> 'vpp')::BIGINT AS vpp,  -- Interleaved chunks per stage.
    r.setup ->> 'schedule' AS schedule,  -- The pipeline schedule, if stated.
    (r.setup ->> 'dp')::BIGINT AS dp,  -- Data-parallel size.
    (r.setup ->> 'zero')::INTEGER AS zero,  -- ZeRO stage.
    (r.setup ->> 'layers_per_stage')::INTEGER[] AS layers_per_stage,  -- Decoder layers per rank; with vpp, per chunk.
    r.setup ->> 'recompute' AS recompute,  -- As --recompute spells it.
    (r.setup ->> 'overlap')::BOOLEAN AS overlap,  -- Traffic ran beside the compute.
    (r.setup ->> 'tp_overlap')::BOOLEAN AS tp_overlap,  -- Overlap of tp traffic; NULL follows overlap.
    (r.setup ->> 'ep_overlap')::BOOLEAN AS ep_overlap,  -- Overlap of expert traffic.
    r.setup ->> 'dispatcher' AS dispatcher,  -- How tokens reach their experts.
    r.setup ->> 'recompute_modules' AS recompute_modules,  -- What selective covers; empty means core_attn.
    r.setup ->> 'offload' AS offload,  -- What the host keeps.
    (r.setup ->> 'flash_attention')::BOOLEAN AS flash_attention,  -- A fused attention kernel was used.
    r.setup ->> 'dtype' AS dtype,  -- The weights' type.
    r.status,  -- ok, oom, failed, or unfinished for a log without a finished step.
    r.step_time_s,  -- Measured. From a log: the median, without the first two timings.
    r.steps,  -- How many timings of a log that is the median of.
    r.step_spread_s,  -- Their median distance from it.
    r.peak_memory_bytes,  -- Measured. From a log: the most that any rank reported as allocated.
    r.peak_memory_bytes / 1024 ** 3 AS peak_memory_gib,  -- The same, as a runs file gives it.
    r.memory_kind,  -- The counter that was read: allocated, reserved or nvidia-smi.
    r.reserved_memory_bytes,  -- From a log: the most that any rank reported as reserved.
    c.search_id,  -- With rank, joins candidates: the plan that this run carried out.
    c.rank,  -- That candidate's rank.
    p.profile_id,  -- Joins profiles: the profile that describes this run.
    r.note,  -- The file's note, or what the log reader had to say.
    r.setup,  -- Everything that the file says was launched, the model's other widths included.
    r.arguments,  -- A log's whole argument dump.
    r.parameters,  -- The model's, where the file states the count or the whole shape.
    coalesce(r.setup ->> 'precision', r.setup ->> 'dtype') AS precision,  -- That of the matrix products.
    r.mean_step_time_s,  -- From a log: the mean, without warm-up, checkpoints and evaluation.
    r.p95_step_time_s  -- The 95th percentile of the same timings.
FROM raw.measured_runs AS r
LEFT JOIN raw.candidates AS c ON c.search_id = r.search_id AND c.rank = r.rank
LEFT JOIN raw.profiles AS p ON p.profile_id = r.profile_id
