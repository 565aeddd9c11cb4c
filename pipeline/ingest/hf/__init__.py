"""Hugging Face model configs."""
