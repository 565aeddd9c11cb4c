-- One row per calibration of training predictions. A name that is used again means the newest.
SELECT
    calibration_id,  -- A hash of its content.
    name,  -- As --calibration takes it.
    created_at::TIMESTAMP AS created_at,  -- When it was fitted.
    runs,  -- How many timed runs it was fitted to.
    error_before,  -- The median relative error of the default constants on them.
    leave_one_out_error,  -- The same after the fit, with each run predicted from the others.
    corrections,  -- The fitted constants.
    profile_id,  -- The profile that the runs were priced from; NULL where they were estimated.
    devices,  -- The devices of its runs.
    clusters,  -- Their clusters.
    frameworks,  -- Their frameworks.
    framework_versions,  -- Their framework versions.
    constants  -- What it corrects: each framework, with a hash of the shipped constants.
FROM raw.calibrations
