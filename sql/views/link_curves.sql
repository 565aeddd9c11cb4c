-- The points that each profile's link curves pass through.
SELECT
    profile_id,  -- Joins profiles.
    p.name AS profile,  -- The profile's name.
    op,  -- send_recv, all_reduce, all_gather, reduce_scatter or all_to_all.
    ranks,  -- Devices that take part.
    nodes,  -- Nodes that the ranks span.
    bytes,  -- The whole buffer, as nccl-tests counts it.
    time_us,  -- The median of the repeats.
    repeats,  -- How many samples the point rests on.
    spread_us,  -- How far the repeats lie from their median.
    label  -- measured, or estimated where the samples were assumed.
FROM raw.link_points JOIN raw.profiles AS p USING (link_curves_id)
