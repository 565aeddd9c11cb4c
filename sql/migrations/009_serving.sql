-- Measured runs of continuous batching give a throughput.

ALTER TABLE raw.inference_runs ADD output_tokens_per_s DOUBLE;
