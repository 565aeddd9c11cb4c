"""Pages that are one HTML file and need no network."""
