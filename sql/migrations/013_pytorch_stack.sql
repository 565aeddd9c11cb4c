-- HSDP's group size.
ALTER TABLE raw.candidates ADD dp_shard INTEGER;
ALTER TABLE raw.rejections ADD dp_shard INTEGER;
-- In format 1, "deepspeed" meant Megatron-DeepSpeed. It now means ZeRO under Trainer.
UPDATE raw.measured_runs SET framework = 'megatron-deepspeed'
WHERE lower(framework) LIKE '%deepspeed%' AND lower(framework) NOT LIKE '%megatron%';
