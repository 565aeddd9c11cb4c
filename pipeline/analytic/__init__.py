"""Parameters, FLOPs and bytes per operation; estimated profiles; inference."""
