"""Measuring blocks and links with torch, with one adapter per framework."""
