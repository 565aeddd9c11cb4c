-- Precision, the dispatchers, recompute by module and offload.

ALTER TABLE raw.profiles ADD precision VARCHAR;

ALTER TABLE raw.block_samples ADD layernorm_us DOUBLE;
ALTER TABLE raw.block_samples ADD layernorm_bytes DOUBLE;
ALTER TABLE raw.block_samples ADD moe_act_us DOUBLE;
ALTER TABLE raw.block_samples ADD moe_act_bytes DOUBLE;
ALTER TABLE raw.block_samples ADD mla_up_proj_us DOUBLE;
ALTER TABLE raw.block_samples ADD mla_up_proj_bytes DOUBLE;
ALTER TABLE raw.block_samples ADD shared_experts_us DOUBLE;
ALTER TABLE raw.block_samples ADD shared_experts_bytes DOUBLE;
ALTER TABLE raw.block_samples ADD feed_forward_us DOUBLE;
ALTER TABLE raw.block_samples ADD feed_forward_bytes DOUBLE;
ALTER TABLE raw.block_samples ADD ep_overlap_us DOUBLE;
ALTER TABLE raw.block_samples ADD allgather_us DOUBLE;
ALTER TABLE raw.block_samples ADD deepep_us DOUBLE;
ALTER TABLE raw.block_samples ADD hybridep_us DOUBLE;

ALTER TABLE raw.block_points ADD layernorm_us DOUBLE;
ALTER TABLE raw.block_points ADD layernorm_bytes DOUBLE;
ALTER TABLE raw.block_points ADD moe_act_us DOUBLE;
ALTER TABLE raw.block_points ADD moe_act_bytes DOUBLE;
ALTER TABLE raw.block_points ADD mla_up_proj_us DOUBLE;
ALTER TABLE raw.block_points ADD mla_up_proj_bytes DOUBLE;
ALTER TABLE raw.block_points ADD shared_experts_us DOUBLE;
ALTER TABLE raw.block_points ADD shared_experts_bytes DOUBLE;
ALTER TABLE raw.block_points ADD feed_forward_us DOUBLE;
ALTER TABLE raw.block_points ADD feed_forward_bytes DOUBLE;
ALTER TABLE raw.block_points ADD ep_overlap_us DOUBLE;
ALTER TABLE raw.block_points ADD allgather_us DOUBLE;
ALTER TABLE raw.block_points ADD deepep_us DOUBLE;
ALTER TABLE raw.block_points ADD hybridep_us DOUBLE;

ALTER TABLE raw.candidates ADD tp_overlap BOOLEAN;
ALTER TABLE raw.candidates ADD ep_overlap BOOLEAN DEFAULT false;
ALTER TABLE raw.candidates ADD dispatcher VARCHAR;
ALTER TABLE raw.candidates ADD recompute_modules VARCHAR DEFAULT '';
ALTER TABLE raw.candidates ADD offload VARCHAR DEFAULT 'none';

ALTER TABLE raw.rejections ADD tp_overlap BOOLEAN;
ALTER TABLE raw.rejections ADD ep_overlap BOOLEAN DEFAULT false;
ALTER TABLE raw.rejections ADD dispatcher VARCHAR;
ALTER TABLE raw.rejections ADD recompute_modules VARCHAR DEFAULT '';
ALTER TABLE raw.rejections ADD offload VARCHAR DEFAULT 'none';
