"""`stagewise report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.commands import compare_options, options, plan_options
from pipeline.spec.option import COMPARE


@plan_options.takes(of=COMPARE)
def report(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SEARCH[:RANK] | A B [C...]]", help="Default: the last search."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.html",
            help="The page. Default: search-ID.html or comparison-IDS.html.",
        ),
    ] = None,
    candidate: compare_options.Candidate = None,
    *,
    kind: compare_options.Kind = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Write one HTML file, which works offline, for a search or a comparison.

    With two names or more, or with a run or a trace, it takes the options of compare.

    Example: stagewise report last -o report.html
    """
    request = plan_options.request_of(given)
    from pipeline.report.terminal import print_json, print_notes, say
    from pipeline.store.store import Store
    from pipeline.workflows import report as workflow
    from pipeline.workflows.files import write_page

    store = Store(home)
    made = workflow.report(store, names or (), request, candidate=candidate, kind=kind)
    path = output or Path(made.file_name)
    write_page(path, made.html, store.home)
    print_notes(made.notes)
    if as_json:
        print_json({"path": str(path.absolute())})
    else:
        say(f"Wrote {path}. It opens in any browser, without a network.")
