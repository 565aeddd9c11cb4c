"""Readers of the files that users bring, one per format."""
