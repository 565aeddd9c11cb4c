-- One row per engine of a calibration that was fitted to inference runs.
SELECT
    inference_calibration_id,  -- A hash of its name and constants.
    name,  -- What --calibration takes; the newest of a name counts.
    stored_at,  -- When it first entered a store.
    fit ->> 'engine' AS engine,  -- The engine; generic is fitted to all the runs.
    (fit ->> 'runs')::INTEGER AS runs,  -- How many runs it was fitted to.
    (fit ->> 'error')::DOUBLE AS left_out_error,  -- Median relative error on runs left out: in total latency, or in TPOT if continuous.
    fit -> 'constants' AS constants,  -- By name; docs/inference.md explains them.
    coalesce(fit ->> 'batching', 'static') AS batching  -- static or continuous.
FROM (SELECT *, unnest(fits::JSON[]) AS fit FROM raw.inference_calibrations)
