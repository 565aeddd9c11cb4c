-- Inference: estimates, measured runs, and the engine constants fitted to them.

CREATE TABLE raw.inferences (
    inference_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    author VARCHAR NOT NULL,
    tags MAP(VARCHAR, VARCHAR) NOT NULL,
    -- The document that `stagewise infer --json` printed.
    result JSON NOT NULL
);

CREATE TABLE raw.inference_runs (
    inference_run_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    position BIGINT NOT NULL,
    origin VARCHAR NOT NULL,
    source VARCHAR,
    note VARCHAR,
    setup JSON NOT NULL,
    ttft_ms DOUBLE,
    tpot_ms DOUBLE,
    total_ms DOUBLE
);

CREATE TABLE raw.inference_calibrations (
    inference_calibration_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    name VARCHAR NOT NULL,
    fits JSON NOT NULL
);
