"""Predictions against measured runs, and calibration."""
