"""Readers of training logs. Megatron's, which shares its arguments with scripts, is in `ingest.megatron`."""
