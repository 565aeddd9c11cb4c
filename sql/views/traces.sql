-- One row per file of a profiler trace. Times are unions of kernel intervals over the whole file.
SELECT
    t.trace_id,  -- A hash of its times.
    t.name,  -- The job's name, which its ranks share.
    t.stored_at,  -- When it was ingested.
    t.origin,  -- The file.
    t.model,  -- The model's name.
    t.cluster,  -- The cluster's name.
    t.device,  -- The device's name.
    t.framework,  -- The training framework.
    t.framework_version,  -- Its version.
    t.libraries,  -- Versions that the trace states.
    t.tags,  -- As given with --tag.
    t.rank,  -- The process's rank.
    t.world_size,  -- Ranks in the job.
    t.steps,  -- Steps in the file.
    t.kernels,  -- Kernels run; on a CPU, operators.
    t.span_s,  -- Compute, exposed communication, exposed copies and idle time together.
    t.compute_s,  -- Time in which a compute kernel ran.
    t.comm_s,  -- Time in which a communication kernel ran.
    t.exposed_comm_s,  -- The part of that without compute.
    t.exposed_copies_s,  -- Time in which only copies ran.
    t.idle_s,  -- Time in which nothing ran.
    c.search_id,  -- With candidate_rank, joins candidates: the plan that the job carried out.
    c.rank AS candidate_rank  -- That candidate's rank.
FROM raw.traces AS t
LEFT JOIN raw.candidates AS c ON c.search_id = t.search_id AND c.rank = t.candidate_rank
