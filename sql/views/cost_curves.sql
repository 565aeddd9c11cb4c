-- The points that each block's cost curves pass through: the medians of its repeats in block_samples.
SELECT
    profile_id,  -- Joins profiles.
    p.name AS profile,  -- The profile's name.
    block,  -- The block's name.
    tp,  -- Tensor-parallel size.
    sp,  -- Sequence parallelism.
    cp,  -- Context-parallel size.
    ep,  -- Expert-parallel size.
    etp,  -- Tensor-parallel size of the experts.
    micro_batch,  -- Sequences per micro-batch.
    seq_len,  -- Tokens in a whole sequence.
    CASE WHEN forward_us IS NULL THEN 'oom' ELSE 'ok' END AS status,  -- ok, or oom for a point that failed and has no figures.
    forward_us,  -- The forward pass, with the traffic inside the block.
    backward_us,  -- The backward pass, likewise.
    output_bytes,  -- What the block hands to the next.
    weight_bytes,  -- Parameters at the profile's dtype, experts included.
    activation_bytes,  -- Kept from the forward pass until the backward pass.
    workspace_bytes,  -- Needed briefly while the block runs.
    optimizer_us,  -- The unsharded optimizer step over weight_bytes.
    expert_weight_bytes,  -- The routed experts' part of weight_bytes.
    selective_us,  -- The part of the forward pass that selective recompute reruns.
    selective_bytes,  -- The part of activation_bytes that selective recompute drops.
    expert_us,  -- The part of both passes that grows with the tokens routed to the device.
    expert_activation_bytes,  -- The part of activation_bytes that grows likewise.
    layernorm_us,  -- As selective_us, for that module.
    layernorm_bytes,  -- As selective_bytes, for that module.
    moe_act_us,  -- As selective_us, for that module.
    moe_act_bytes,  -- As selective_bytes, for that module.
    mla_up_proj_us,  -- As selective_us, for that module.
    mla_up_proj_bytes,  -- As selective_bytes, for that module.
    shared_experts_us,  -- As selective_us, for that module.
    shared_experts_bytes,  -- As selective_bytes, for that module.
    feed_forward_us,  -- As selective_us, for that module.
    feed_forward_bytes,  -- As selective_bytes, for that module.
    ep_overlap_us,  -- Both passes, were all expert traffic hidden.
    allgather_us,  -- Both passes with that dispatcher.
    deepep_us,  -- Both passes with that dispatcher.
    hybridep_us,  -- Both passes with that dispatcher.
    overlap_us,  -- The part of both passes that overlapping the block's traffic would hide.
    weight_gradient_us,  -- The weight gradients' part of backward_us.
    repeats,  -- How many samples the point rests on.
    forward_spread_us,  -- How far the repeats of forward_us lie from their median.
    backward_spread_us,  -- Likewise for backward_us.
    label  -- measured or estimated.
FROM raw.block_points JOIN raw.profiles AS p USING (block_curves_id)
