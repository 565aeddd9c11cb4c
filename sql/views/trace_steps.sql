-- One row per step of a trace. A step owns the device work launched during it.
SELECT
    s.trace_id,  -- Joins traces.
    t.name,  -- The job's name, which its ranks share.
    t.rank,  -- The process's rank.
    s.step,  -- The step's number.
    s.host_s,  -- Its length on the host.
    s.step_time_s,  -- Its span, and the device's wait before it.
    s.kernels,  -- Kernels run; on a CPU, operators.
    s.span_s,  -- Compute, exposed communication, exposed copies and idle time together.
    s.compute_s,  -- Time in which a compute kernel ran.
    s.comm_s,  -- Time in which a communication kernel ran.
    s.exposed_comm_s,  -- The part of that without compute.
    s.exposed_copies_s,  -- Time in which only copies ran.
    s.idle_s,  -- Time in which nothing ran.
    s.forward_s,  -- The forward pass, with its layers' traffic.
    s.backward_s,  -- The backward pass, likewise.
    s.optimizer_s,  -- The optimizer's kernels.
    s.gradient_sync_s  -- Other exposed reductions and gathers.
FROM raw.trace_steps AS s JOIN raw.traces AS t USING (trace_id)
