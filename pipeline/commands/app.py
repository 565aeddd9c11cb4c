"""Builds the Typer app, and turns our errors into one message and an exit code."""

import atexit
import gc
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from pipeline.commands.options import Home
from pipeline.spec.errors import InputError, StagewiseError

# Command -> "module:attribute". The attribute is a function, or a Typer app for a group.
COMMANDS = {
    "demo": "demo:demo",
    "search": "search:search",
    "simulate": "simulate:simulate",
    "show": "show:show",
    "export": "export:export",
    "profile": "profile:profile",
    "estimate": "estimate:estimate",
    "ingest": "ingest:ingest",
    "profiles": "listing:profiles",
    "searches": "listing:searches",
    "curves": "curves:curves",
    "models": "catalog:models",
    "devices": "catalog:devices",
    "compare": "compare:compare",
    "trends": "trends:trends",
    "report": "report:report",
    "rerun": "rerun:rerun",
    "label": "manage:label",
    "delete": "manage:delete",
    "sql": "sql:sql",
    "snapshot": "sql:snapshot",
    "bundle": "bundle:bundle",
    "track": "track:track",
    "mlflow-ui": "track:mlflow_ui",
    "validate": "accuracy:validate",
    "calibrate": "accuracy:calibrate",
    "flops": "flops:flops",
    "infer": "infer:infer",
    "ui": "ui:ui",
    "tinker": "tinker:tinker",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"stagewise {version('stagewise')}")
        raise typer.Exit


def _root(
    home: Home = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Plan the training of a large model over a cluster, and explain why it got slower.

    Example: stagewise demo
    """
    if home is not None:
        os.environ["STAGEWISE_HOME"] = str(home)


def _flush(*_: object, **__: object) -> None:
    """Typer ends quietly on a closed pipe; Python's own flush at exit would complain of it."""
    sys.stdout.flush()


def _skip_last_collections() -> None:
    """Python ends by sweeping every library's objects. Only SQLite, under MLflow, needs that to close."""
    if "sqlalchemy" not in sys.modules:
        gc.freeze()


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    # Plain help: rich's would double the start-up time.
    app = typer.Typer(
        no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False, result_callback=_flush
    )
    app.callback()(_root)
    for name in names:
        module, attribute = COMMANDS[name].split(":")
        command = getattr(import_module(f"pipeline.commands.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Typer inspects every command that it is given, so give it only the one that will run.
    names = arguments[:1] if arguments and arguments[0] in COMMANDS else list(COMMANDS)
    # A search makes a great many small values and few cycles, so frequent collection only slows it.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collections)
    if isinstance(sys.stdout, TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does: a name may be in any script.
    try:
        build_app(names)(arguments, prog_name="stagewise")
    except StagewiseError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:  # Typer does the same, but only once the commands are loaded.
        sys.exit(130)
