"""Writes an export where it belongs, and describes it as the JSON document of `export`."""

import json
from pathlib import Path
from typing import Any

from pipeline.launch.recipe import start_command
from pipeline.report.plan_json import candidate_json, job_json
from pipeline.store.store import Store
from pipeline.workflows.export import Export, default_script_path, save_export


def deliver_export(
    store: Store, export: Export, output: Path | None, as_json: bool, force: bool = False
) -> dict[str, Any]:
    """A rewritten script is always written; flags only to an `output`, as JSON if asked or so named."""
    script = export.original
    output = output or (default_script_path(export, script) if script else None)
    document = {
        "search_id": export.search_id,
        **job_json(export.problem.job),
        **candidate_json(export.candidate),
        "flags": export.flags,
        "environment": dict(export.environment),
        "launcher": export.text if export.is_script and not script else None,
        "config": export.text if export.is_config else None,
        "command": start_command(export.problem, export.candidate.strategy, output),
        "output": output,
        "diff": export.diff(output) if script and output else None,
        "notes": export.notes,
    }
    if output:
        saves_json = not script and not export.is_config and (as_json or output.suffix == ".json")
        text = json.dumps(document, indent=2, default=str) + "\n" if saves_json else None
        save_export(export, output, store.home, text, force)
    return document
