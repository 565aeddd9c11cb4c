-- One row per profile, with its current labels.
WITH shaped AS (
    SELECT profile_id, lower(model) AS model,
        list_sum([part.count FOR part IN blocks IF part.role IN ('layer', 'moe_layer')])::INTEGER AS layers,
        -- Only the sizes that every source states, so that a script, a preset and a later release agree.
        -- The vocabulary is rounded up past any padding.
        CASE WHEN shape IS NOT NULL THEN concat_ws(
            ' ', shape ->> 'layers', shape ->> 'hidden', shape ->> 'heads', shape ->> 'kv_heads', shape ->> 'head_dim',
            coalesce(shape ->> '$.experts.ffn_hidden', shape ->> 'ffn_hidden'), shape ->> '$.experts.count',
            shape ->> '$.experts.top_k', ((shape ->> 'vocab')::BIGINT + 8191) // 8192, shape ->> 'mixers'
        ) END AS sizes
    FROM raw.profiles
), identities AS (
    -- A profile without a shape belongs with those of its name and depth, if they have one shape.
    SELECT profile_id, layers, left(md5(coalesce(
        sizes, CASE WHEN min(sizes) OVER alike = max(sizes) OVER alike THEN min(sizes) OVER alike END,
        concat_ws(' ', model, layers)
    )), 8) AS model_id
    FROM shaped WINDOW alike AS (PARTITION BY model, layers)
)
SELECT
    profile_id,  -- A hash of the samples and of what the files say of their origin.
    name,  -- Not unique: on the command line a name means its newest profile.
    model,  -- The model's name.
    source,  -- measured, imported or estimated.
    dtype,  -- The weights' type.
    attention,  -- The attention kernel.
    precision,  -- The low-precision recipe, if any.
    device,  -- The device's name.
    device_memory_bytes,  -- One device's memory.
    devices_per_node,  -- Devices in each node.
    cluster,  -- The cluster's name.
    framework,  -- The training framework.
    framework_version,  -- The framework's version.
    library_versions,  -- Other libraries' versions, as library_versions['torch'].
    tags,  -- Read one as tags['team'].
    layers,  -- Decoder layers.
    blocks,  -- The model's runs of identical blocks, in order.
    block_samples,  -- Its rows in block_samples.
    link_samples,  -- Its rows in link_samples.
    kernel_samples,  -- Its rows in kernel_samples.
    try_cast(p.measured_at AS TIMESTAMP) AS measured_at,  -- When it was measured, if known.
    stored_at,  -- When it first entered a store.
    coalesce(try_cast(p.measured_at AS TIMESTAMP), stored_at) AS dated_at,  -- measured_at, else stored_at: what --since and --until compare.
    command,  -- The command that made it.
    notes,  -- Caveats that every result resting on it repeats.
    shape,  -- The model's architecture, where known.
    id_recipe,  -- The version of the recipe that made profile_id.
    model_id  -- The same for models of the same sizes, whatever their names.
FROM raw.profiles AS p JOIN identities USING (profile_id)
