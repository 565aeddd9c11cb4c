-- Profiles, measured links, cost curves and searches.
-- Tables live in the schema `raw` and may change with any migration; the views in `main` are the promise.
-- Ids are hashes or random, never counters, so that two stores can be merged. Times are UTC.
-- `position` keeps the order of a list, so that a value loads back as it was saved.

CREATE TABLE raw.profiles (
    profile_id VARCHAR PRIMARY KEY,
    id_recipe INTEGER NOT NULL,
    stored_at TIMESTAMP NOT NULL,
    labelled_at TIMESTAMP,
    block_curves_id VARCHAR NOT NULL,
    link_curves_id VARCHAR NOT NULL,
    block_samples BIGINT NOT NULL,
    link_samples BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    blocks STRUCT(name VARCHAR, role VARCHAR, count INTEGER, frozen BOOLEAN)[] NOT NULL,
    dtype VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    device VARCHAR,
    attention VARCHAR,
    device_memory_bytes BIGINT,
    devices_per_node INTEGER,
    cluster VARCHAR,
    framework VARCHAR,
    framework_version VARCHAR,
    library_versions MAP(VARCHAR, VARCHAR) NOT NULL,
    measured_at VARCHAR,
    command VARCHAR,
    tags MAP(VARCHAR, VARCHAR) NOT NULL,
    notes VARCHAR[] NOT NULL,
    shape JSON
);

-- A row without forward_us ran out of memory or failed.
CREATE TABLE raw.block_samples (
    profile_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    block VARCHAR NOT NULL,
    tp INTEGER NOT NULL,
    sp BOOLEAN NOT NULL,
    cp INTEGER NOT NULL,
    ep INTEGER NOT NULL,
    etp INTEGER NOT NULL,
    micro_batch BIGINT NOT NULL,
    seq_len BIGINT NOT NULL,
    forward_us DOUBLE,
    backward_us DOUBLE,
    output_bytes DOUBLE,
    weight_bytes DOUBLE,
    activation_bytes DOUBLE,
    workspace_bytes DOUBLE,
    optimizer_us DOUBLE,
    expert_weight_bytes DOUBLE,
    selective_us DOUBLE,
    selective_bytes DOUBLE,
    expert_us DOUBLE,
    expert_activation_bytes DOUBLE,
    overlap_us DOUBLE
);

CREATE TABLE raw.profile_links (
    profile_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    op VARCHAR NOT NULL,
    ranks INTEGER NOT NULL,
    nodes INTEGER NOT NULL,
    bytes BIGINT NOT NULL,
    time_us DOUBLE NOT NULL,
    assumed BOOLEAN NOT NULL
);

-- One run of nccl-tests or the like. The runs of one ingest share their stored_at.
CREATE TABLE raw.link_runs (
    link_run_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    labelled_at TIMESTAMP,
    cluster VARCHAR NOT NULL,
    origin VARCHAR,
    tags MAP(VARCHAR, VARCHAR) NOT NULL
);

CREATE TABLE raw.cluster_links (
    link_run_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    op VARCHAR NOT NULL,
    ranks INTEGER NOT NULL,
    nodes INTEGER NOT NULL,
    bytes BIGINT NOT NULL,
    time_us DOUBLE NOT NULL,
    assumed BOOLEAN NOT NULL
);

-- Curves are stored under a hash of their points. A profile and the searches priced with its curves share
-- one copy; a search priced with other curves, such as its cluster's links, has its own.
CREATE TABLE raw.block_points (
    block_curves_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    block VARCHAR NOT NULL,
    tp INTEGER NOT NULL,
    sp BOOLEAN NOT NULL,
    cp INTEGER NOT NULL,
    ep INTEGER NOT NULL,
    etp INTEGER NOT NULL,
    micro_batch BIGINT NOT NULL,
    seq_len BIGINT NOT NULL,
    forward_us DOUBLE,
    backward_us DOUBLE,
    output_bytes DOUBLE,
    weight_bytes DOUBLE,
    activation_bytes DOUBLE,
    workspace_bytes DOUBLE,
    optimizer_us DOUBLE,
    expert_weight_bytes DOUBLE,
    selective_us DOUBLE,
    selective_bytes DOUBLE,
    expert_us DOUBLE,
    expert_activation_bytes DOUBLE,
    overlap_us DOUBLE,
    repeats INTEGER NOT NULL,
    forward_spread_us DOUBLE NOT NULL,
    backward_spread_us DOUBLE NOT NULL,
    label VARCHAR NOT NULL
);

CREATE TABLE raw.link_points (
    link_curves_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    op VARCHAR NOT NULL,
    ranks INTEGER NOT NULL,
    nodes INTEGER NOT NULL,
    bytes BIGINT NOT NULL,
    time_us DOUBLE NOT NULL,
    repeats INTEGER NOT NULL,
    spread_us DOUBLE NOT NULL,
    label VARCHAR NOT NULL
);

-- `profile` is the profile's description as it was priced, whatever its labels have become since.
CREATE TABLE raw.searches (
    search_id VARCHAR PRIMARY KEY,
    stored_at TIMESTAMP NOT NULL,
    labelled_at TIMESTAMP,
    created_at VARCHAR NOT NULL,
    author VARCHAR NOT NULL,
    name VARCHAR,
    tags MAP(VARCHAR, VARCHAR),
    profile_id VARCHAR NOT NULL,
    block_curves_id VARCHAR NOT NULL,
    link_curves_id VARCHAR NOT NULL,
    cluster VARCHAR,
    calibration VARCHAR,
    cost_model_version INTEGER NOT NULL,
    profile JSON NOT NULL,
    job JSON NOT NULL,
    runtime JSON NOT NULL,
    space JSON NOT NULL,
    options JSON NOT NULL,
    model_flops_per_step DOUBLE,
    peak_flops_per_device_s DOUBLE,
    notes VARCHAR[] NOT NULL,
    input_notes VARCHAR[] NOT NULL,
    search_seconds DOUBLE NOT NULL,
    candidates BIGINT NOT NULL,
    rejections BIGINT NOT NULL
);

CREATE TABLE raw.candidates (
    search_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    tp INTEGER NOT NULL,
    sp BOOLEAN NOT NULL,
    cp INTEGER NOT NULL,
    ep INTEGER NOT NULL,
    etp INTEGER NOT NULL,
    pp INTEGER NOT NULL,
    vpp INTEGER NOT NULL,
    dp INTEGER NOT NULL,
    micro_batch BIGINT NOT NULL,
    zero INTEGER NOT NULL,
    selective BOOLEAN NOT NULL,
    overlap BOOLEAN NOT NULL,
    layers_per_chunk INTEGER[] NOT NULL,
    recompute_counts INTEGER[] NOT NULL,
    -- These four follow from the columns above; they are written out for SQL.
    strategy VARCHAR NOT NULL,
    recompute VARCHAR NOT NULL,
    layers_per_stage INTEGER[] NOT NULL,
    recompute_layers INTEGER[] NOT NULL,
    rank INTEGER NOT NULL,
    step_time_s DOUBLE NOT NULL,
    pipeline_time_s DOUBLE NOT NULL,
    bubble_s DOUBLE NOT NULL,
    gradient_sync_s DOUBLE NOT NULL,
    optimizer_s DOUBLE NOT NULL,
    peak_memory_bytes BIGINT NOT NULL,
    fits BOOLEAN NOT NULL,
    tokens_per_device_s DOUBLE NOT NULL,
    mfu DOUBLE,
    label VARCHAR NOT NULL,
    block_label VARCHAR NOT NULL,
    link_label VARCHAR NOT NULL,
    step_time_low_s DOUBLE NOT NULL,
    step_time_high_s DOUBLE NOT NULL,
    at_risk BOOLEAN NOT NULL,
    leaner INTEGER NOT NULL,
    pareto BOOLEAN NOT NULL,
    tie BOOLEAN NOT NULL
);

CREATE TABLE raw.stages (
    search_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    stage INTEGER NOT NULL,
    layers INTEGER NOT NULL,
    recompute_layers INTEGER NOT NULL,
    forward_s DOUBLE NOT NULL,
    backward_s DOUBLE NOT NULL,
    recompute_s DOUBLE NOT NULL,
    send_s DOUBLE NOT NULL,
    gradient_sync_s DOUBLE NOT NULL,
    optimizer_s DOUBLE NOT NULL,
    weight_bytes BIGINT NOT NULL,
    gradient_bytes BIGINT NOT NULL,
    optimizer_bytes BIGINT NOT NULL,
    activation_bytes BIGINT NOT NULL,
    recompute_bytes BIGINT NOT NULL,
    workspace_bytes BIGINT NOT NULL
);

CREATE TABLE raw.rejections (
    search_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    tp INTEGER NOT NULL,
    sp BOOLEAN NOT NULL,
    cp INTEGER NOT NULL,
    ep INTEGER NOT NULL,
    etp INTEGER NOT NULL,
    pp INTEGER NOT NULL,
    vpp INTEGER NOT NULL,
    dp INTEGER NOT NULL,
    micro_batch BIGINT NOT NULL,
    zero INTEGER NOT NULL,
    selective BOOLEAN NOT NULL,
    overlap BOOLEAN NOT NULL,
    reason VARCHAR NOT NULL,
    detail VARCHAR NOT NULL,
    needed_bytes BIGINT
);
