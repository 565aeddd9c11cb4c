"""Stagewise: plan the training of a large model over a cluster.

The names in `__all__` are the Python API. Each function takes its command's options and returns the document
that the command prints with `--json`. The modules under `pipeline` are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "InputError",
    "StagewiseError",
    "compare",
    "estimate",
    "export",
    "flops",
    "infer",
    "ingest_files",
    "plan",
    "query",
    "show",
    "simulate",
    "validate",
]

if TYPE_CHECKING:
    from pipeline.api.functions import (
        compare,
        estimate,
        export,
        flops,
        infer,
        ingest_files,
        plan,
        query,
        show,
        simulate,
        validate,
    )
    from pipeline.spec.errors import InputError, StagewiseError
else:
    # Every command and the profiler's worker import this package, so it loads nothing until it is asked.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
        module = "spec.errors" if name.endswith("Error") else "api.functions"
        return getattr(import_module(f"pipeline.{module}"), name)

    def __dir__():
        return list(__all__)
