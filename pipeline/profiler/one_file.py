"""Joins the worker's modules and a plan into one file that runs without Stagewise."""

import ast
import pprint
from importlib.resources import files

from pipeline.profiler.worker.plan import Plan, plan_to_json

_PACKAGE = "pipeline.profiler.worker"
_HEADER = '''#!/usr/bin/env python3
"""Stagewise's profiler as one file. It needs Python 3.8, torch and the framework, and no network.

One machine:  python THIS_FILE
torchrun:     torchrun --nnodes N --nproc-per-node 8 --node-rank R --master-addr HOST THIS_FILE
Slurm:        srun --nodes N --ntasks-per-node 8 python THIS_FILE

Then copy the folder stagewise-profile (or --output) back from the first node, and `stagewise ingest` it.
"""

from __future__ import annotations

import gc

gc.set_threshold(200_000)  # While torch loads: collecting as usual would make that a third slower.
'''
_FOOTER = """if __name__ == "__main__":
    sys.exit(worker_main(PLAN, Path(__file__).resolve()))
"""


def _collect(name: str, imports: set[str], sections: dict[str, str]) -> None:
    """Add a module to `sections` after those that it needs, and its outside imports to `imports`."""
    if name in sections:
        return
    source = (files(_PACKAGE) / f"{name}.py").read_text("utf-8")
    tree = ast.parse(source)
    statements = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in statements:
        if isinstance(node, ast.Import):
            imports.add(ast.unparse(node))
        elif node.module and node.module.startswith(_PACKAGE):
            _collect(node.module.rpartition(".")[2], imports, sections)
        elif node.module != "__future__":
            imports.update(f"from {node.module} import {ast.unparse(alias)}" for alias in node.names)
    title = f"{name}: {ast.get_docstring(tree)}"
    heading = "\n".join(f"# {line}".rstrip() for line in ["-" * 100, *title.splitlines()])
    body = "\n".join(source.splitlines()[statements[-1].end_lineno :]).strip()
    sections[name] = f"{heading}\n\n\n{body}"


def worker_source(plan: Plan) -> str:
    imports: set[str] = set()
    sections: dict[str, str] = {}
    _collect("main", imports, sections)
    ordered = sorted(
        imports - {"import gc"}, key=lambda line: ("torch" in line, line.startswith("from"), line)
    )
    values = pprint.pformat(plan_to_json(plan), width=110, compact=True, sort_dicts=False)
    parts = [_HEADER + "\n" + "\n".join(ordered), f"PLAN = {values}", *sections.values(), _FOOTER]
    return "\n\n\n".join(parts)
