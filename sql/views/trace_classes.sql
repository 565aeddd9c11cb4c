-- One row per step and kernel class of a trace.
SELECT
    c.trace_id,  -- Joins traces.
    t.name,  -- The job's name, which its ranks share.
    t.rank,  -- The process's rank.
    c.step,  -- The step's number.
    c.kernel_class,  -- matmul, attention, experts, optimizer, elementwise, a collective, copies or idle.
    c.calls,  -- How often it ran.
    c.time_s,  -- Time in which it ran.
    c.exposed_s  -- The part that no class before it hides. These sum to step_time_s.
FROM raw.trace_classes AS c JOIN raw.traces AS t USING (trace_id)
