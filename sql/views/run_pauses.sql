-- One row per checkpoint or evaluation whose time a log shows.
SELECT
    p.run_id,  -- Joins measured_runs.
    r.name,  -- The run's name.
    p.kind,  -- checkpoint or evaluation.
    p.step,  -- The last step logged before it.
    p.time_s  -- How long it took.
FROM raw.run_pauses AS p JOIN raw.measured_runs AS r USING (run_id)
