-- Measured training runs, and the calibrations fitted to them.

-- `setup` is what the file says was launched. The columns from name to profile_id start as the file's and
-- can be corrected, so they stay outside the id. A link to a search or a profile may outlive its target.
CREATE TABLE raw.measured_runs (
    run_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    labelled_at TIMESTAMP,
    position INTEGER NOT NULL,
    name VARCHAR,
    model VARCHAR,
    cluster VARCHAR,
    device VARCHAR,
    devices_per_node BIGINT,
    framework VARCHAR,
    framework_version VARCHAR,
    shape JSON,
    tags MAP(VARCHAR, VARCHAR) NOT NULL,
    search_id VARCHAR,
    rank INTEGER,
    profile_id VARCHAR,
    source VARCHAR,
    sweep VARCHAR,
    note VARCHAR,
    origin VARCHAR,
    setup JSON NOT NULL,
    arguments MAP(VARCHAR, VARCHAR) NOT NULL,
    status VARCHAR,
    step_time_s DOUBLE,
    peak_memory_bytes BIGINT,
    memory_kind VARCHAR,
    steps BIGINT,
    step_spread_s DOUBLE,
    reserved_memory_bytes BIGINT
);

-- A name used again means the newest; searches keep the constants that they were priced with.
CREATE TABLE raw.calibrations (
    calibration_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    name VARCHAR NOT NULL,
    corrections JSON NOT NULL,
    runs INTEGER NOT NULL,
    error_before DOUBLE NOT NULL,
    leave_one_out_error DOUBLE,
    created_at VARCHAR NOT NULL,
    profile_id VARCHAR,
    devices VARCHAR[] NOT NULL,
    clusters VARCHAR[] NOT NULL,
    frameworks VARCHAR[] NOT NULL,
    framework_versions VARCHAR[] NOT NULL
);
