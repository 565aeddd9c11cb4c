"""Comparing profiles, searches and runs."""
