"""`stagewise export`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options


def export(
    reference: Annotated[
        str, typer.Argument(metavar="SEARCH[:RANK]", help="A search's id or name, or last.")
    ],
    script: Annotated[
        Path | None,
        typer.Option("--script", metavar="FILE", help="Your launch script, to rewrite into a new file."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write. With --script, by default a new one beside it.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file that --output names.")] = False,
    variables: options.SetVariables = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME[@VERSION]", help="Default: the search's."),
    ] = None,
    with_model: Annotated[
        bool, typer.Option("--with-model", help="Also write the flags of the model's shape, for Megatron.")
    ] = False,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Write a candidate's launch flags, or rewrite your launch script for it.

    Example: stagewise export last:1 --script pretrain.sh -o pretrain-planned.sh
    """
    from pipeline.launch.recipe import SAVED_AS
    from pipeline.report.export import print_command, print_environment, print_heading, print_verbatim
    from pipeline.report.terminal import notice, print_json, print_notes, print_warnings, short_id
    from pipeline.store.store import Store
    from pipeline.workflows.export import export_candidate
    from pipeline.workflows.export_document import deliver_export

    store = Store(home)
    result = export_candidate(
        store, reference, script, options.parse_pairs(variables, "--set"), target, with_model
    )
    document = deliver_export(store, result, output, as_json, force)
    candidate, output, diff = result.candidate, document["output"], document["diff"]
    notes = print_warnings(result.notes)
    print_heading(f"{short_id(result.search_id)}:{candidate.rank}", result.problem, candidate.strategy)
    if as_json:
        print_json(document)
    elif script or not output:
        print_verbatim(result.text if diff is None else diff or "The script already launches this plan.")
    if not (result.is_script or result.is_config):
        print_environment(result.environment)
    elif result.is_script and not script:
        notice("Each stage has its own recompute count, which no flag can say, so this is a launcher script.")
    print_notes(note for note in notes if not note.startswith(SAVED_AS))
    if output:
        notice(f"Wrote {output}.")
    if document["command"]:
        print_command(document["command"], is_saved=bool(output))
