-- Every timing of a log, and profiler traces.

ALTER TABLE raw.measured_runs ADD mean_step_time_s DOUBLE;
ALTER TABLE raw.measured_runs ADD p95_step_time_s DOUBLE;
ALTER TABLE raw.measured_runs ADD step_tokens DOUBLE;
ALTER TABLE raw.measured_runs ADD parameters BIGINT;
-- A hash of what a log printed. It is the run's id too, unless the run was stored before its steps were.
ALTER TABLE raw.measured_runs ADD log_id VARCHAR;

CREATE TABLE raw.run_steps (
    run_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    step BIGINT NOT NULL,
    time_s DOUBLE NOT NULL,
    phase VARCHAR NOT NULL,
    skipped BIGINT NOT NULL
);

-- `position` is that of the timing in run_steps.
CREATE TABLE raw.run_timers (
    run_id VARCHAR NOT NULL,
    timer VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    least_s DOUBLE,
    most_s DOUBLE NOT NULL,
    slowest_rank INTEGER
);

CREATE TABLE raw.run_pauses (
    run_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    kind VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    time_s DOUBLE NOT NULL
);

-- One file, and so one rank. The columns from name to candidate_rank can be corrected.
CREATE TABLE raw.traces (
    trace_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    labelled_at TIMESTAMP,
    name VARCHAR NOT NULL,
    model VARCHAR,
    cluster VARCHAR,
    device VARCHAR,
    framework VARCHAR,
    framework_version VARCHAR,
    tags MAP(VARCHAR, VARCHAR) NOT NULL,
    search_id VARCHAR,
    candidate_rank INTEGER,
    origin VARCHAR NOT NULL,
    rank INTEGER NOT NULL,
    world_size INTEGER,
    started_s DOUBLE NOT NULL,
    on_device BOOLEAN NOT NULL,
    names_groups BOOLEAN NOT NULL,
    libraries MAP(VARCHAR, VARCHAR) NOT NULL,
    steps BIGINT NOT NULL,
    kernels BIGINT NOT NULL,
    span_s DOUBLE NOT NULL,
    compute_s DOUBLE NOT NULL,
    comm_s DOUBLE NOT NULL,
    exposed_comm_s DOUBLE NOT NULL,
    exposed_copies_s DOUBLE NOT NULL,
    idle_s DOUBLE NOT NULL
);

CREATE TABLE raw.trace_steps (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    step BIGINT NOT NULL,
    host_s DOUBLE NOT NULL,
    step_time_s DOUBLE NOT NULL,
    kernels BIGINT NOT NULL,
    span_s DOUBLE NOT NULL,
    compute_s DOUBLE NOT NULL,
    comm_s DOUBLE NOT NULL,
    exposed_comm_s DOUBLE NOT NULL,
    exposed_copies_s DOUBLE NOT NULL,
    idle_s DOUBLE NOT NULL,
    forward_s DOUBLE NOT NULL,
    backward_s DOUBLE NOT NULL,
    optimizer_s DOUBLE NOT NULL,
    gradient_sync_s DOUBLE NOT NULL
);

CREATE TABLE raw.trace_classes (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    step BIGINT NOT NULL,
    kernel_class VARCHAR NOT NULL,
    calls BIGINT NOT NULL,
    time_s DOUBLE NOT NULL,
    exposed_s DOUBLE NOT NULL
);

CREATE TABLE raw.trace_kernels (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    step BIGINT NOT NULL,
    kernel_class VARCHAR NOT NULL,
    kernel VARCHAR NOT NULL,
    calls BIGINT NOT NULL,
    time_s DOUBLE NOT NULL
);

CREATE TABLE raw.trace_groups (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    step BIGINT NOT NULL,
    members VARCHAR NOT NULL,
    time_s DOUBLE NOT NULL
);

CREATE TABLE raw.trace_samples (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    kernel VARCHAR NOT NULL,
    dtype VARCHAR NOT NULL,
    count BIGINT NOT NULL,
    m BIGINT NOT NULL,
    k BIGINT NOT NULL,
    n BIGINT NOT NULL,
    time_us DOUBLE NOT NULL,
    includes_cast BOOLEAN NOT NULL
);

CREATE TABLE raw.trace_links (
    trace_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    op VARCHAR NOT NULL,
    ranks BIGINT NOT NULL,
    nodes BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    time_us DOUBLE NOT NULL,
    assumed BOOLEAN NOT NULL
);
