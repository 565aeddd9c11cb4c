"""The Python API, which `pipeline` offers under its own name."""
