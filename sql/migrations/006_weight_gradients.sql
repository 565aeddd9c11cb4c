-- The backward pass in two parts, for zero-bubble schedules and for frozen weights.
ALTER TABLE raw.block_samples ADD weight_gradient_us DOUBLE;
ALTER TABLE raw.block_points ADD weight_gradient_us DOUBLE;
