"""Megatron's arguments, and its training logs."""
