-- One row per step for each of a trace's 300 leading kernels.
SELECT
    k.trace_id,  -- Joins traces.
    t.name,  -- The job's name, which its ranks share.
    t.rank,  -- The process's rank.
    k.step,  -- The step's number.
    k.kernel_class,  -- As in trace_classes.
    k.kernel,  -- Its name. In the class idle, what the host was in.
    k.calls,  -- How often it ran.
    k.time_s  -- Time in which it ran.
FROM raw.trace_kernels AS k JOIN raw.traces AS t USING (trace_id)
