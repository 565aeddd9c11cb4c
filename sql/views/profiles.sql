-- One row per profile, with its current labels.
SELECT
    profile_id,  -- A hash of the samples and of what the files say of their origin.
    name,  -- Not unique: on the command line a name means its newest profile.
    model,  -- The model's name.
    source,  -- measured, imported or estimated.
    dtype,  -- The weights' type.
    attention,  -- The attention kernel.
    device,  -- The device's name.
    device_memory_bytes,  -- One device's memory.
    devices_per_node,  -- As recorded with the profile.
    cluster,  -- The cluster's name.
    framework,  -- The training framework.
    framework_version,  -- What NAME@VERSION picks by.
    library_versions,  -- Other libraries' versions, as library_versions['torch'].
    tags,  -- Read one as tags['team'].
    list_sum([part.count FOR part IN blocks IF part.role IN ('layer', 'moe_layer')])::INTEGER AS layers,  -- Decoder layers.
    blocks,  -- The model's runs of identical blocks, in order.
    block_samples,  -- Its rows in block_samples.
    link_samples,  -- Its rows in link_samples.
    try_cast(p.measured_at AS TIMESTAMP) AS measured_at,  -- When it was measured, if known.
    stored_at,  -- When it first entered a store.
    coalesce(try_cast(p.measured_at AS TIMESTAMP), stored_at) AS dated_at,  -- measured_at, else stored_at: what --since and --until compare.
    command,  -- The command that made it.
    notes,  -- Caveats that every result resting on it repeats.
    shape,  -- The model's architecture, where known.
    id_recipe  -- The version of the recipe that made profile_id.
FROM raw.profiles AS p
