-- The link curves that each search was priced with: its profile's, or its cluster's at the time.
SELECT
    search_id,  -- Joins searches.
    op,  -- send_recv, all_reduce, all_gather, reduce_scatter or all_to_all.
    ranks,  -- Devices that take part.
    nodes,  -- Nodes that the ranks span.
    bytes,  -- The whole buffer, as nccl-tests counts it.
    time_us,  -- The median of the repeats.
    repeats,  -- How many samples the point rests on.
    spread_us,  -- How far the repeats lie from their median.
    label  -- measured, or estimated where the samples were assumed.
FROM raw.link_points JOIN raw.searches USING (link_curves_id)
