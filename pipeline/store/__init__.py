"""The only code that talks to DuckDB."""
