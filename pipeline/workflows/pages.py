"""Writes an HTML page where the user asked."""

from pathlib import Path

from pipeline.workflows.files import write_whole


def write_page(path: Path, html: str) -> None:
    write_whole(path, html.encode("utf-8", "replace"))
