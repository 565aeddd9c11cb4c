-- One row per timing of a training log.
SELECT
    s.run_id,  -- Joins measured_runs.
    r.name,  -- The run's name.
    s.position,  -- Its place in the log, from 0.
    s.step,  -- The step's number.
    s.time_s,  -- The mean step time since the timing before.
    s.phase,  -- steady, warm_up, ramp_up, or checkpoint or evaluation where one made it longer.
    s.skipped  -- Steps without an update, after an overflow or a NaN.
FROM raw.run_steps AS s JOIN raw.measured_runs AS r USING (run_id)
