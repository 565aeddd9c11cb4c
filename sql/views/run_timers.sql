-- One row per Megatron timer and timing of a log.
SELECT
    s.run_id,  -- Joins measured_runs.
    s.name,  -- The run's name.
    s.position,  -- Its place in the log, from 0.
    s.step,  -- The step's number.
    s.phase,  -- As in run_steps.
    t.timer,  -- Megatron's name for it.
    t.least_s,  -- The least over the ranks, if printed.
    t.most_s,  -- The most over the ranks.
    t.slowest_rank  -- With --timing-log-option all, the rank with the most.
FROM raw.run_timers AS t JOIN run_steps AS s USING (run_id, position)
