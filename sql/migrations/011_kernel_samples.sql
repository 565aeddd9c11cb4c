-- A profile of one device's kernels has these rows, and no blocks.
ALTER TABLE raw.profiles ADD kernel_samples INTEGER DEFAULT 0;

CREATE TABLE raw.kernel_samples (
    profile_id VARCHAR NOT NULL,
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
