"""`stagewise search`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.commands import options, plan_options
from pipeline.spec.option import SEARCH

if TYPE_CHECKING:
    from pipeline.planning.options import PlanRequest
    from pipeline.spec.result import Search
    from pipeline.store.store import Store


@plan_options.takes(of=SEARCH)
def search(
    *,
    top: Annotated[
        int | None, typer.Option(min=1, help="Print the fastest N. Default: the best of each family.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the counts, and every note.")
    ] = False,
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Rank the ways to split a training job, and recommend one.

    Plan from a stored --profile, from --model, --device and --seq-len, or from your own --script. The search
    is stored and logged to MLflow. It exits with 1 if nothing fits.

    Example: stagewise search --model llama3-70b --device h100-sxm-80gb --seq-len 8192 --nodes 8
    --global-batch 512
    """
    request = plan_options.request_of(given)
    from pipeline.store.store import Store
    from pipeline.workflows.tracking import check_track, track_search

    check_track(track)
    store = Store(home)
    run = _sweep if request.is_sweep else _one_size
    searches = run(store, request, top, verbose, as_json)
    for found in searches:
        track_search(store, found.search_id, track)
    if not any(found.result.candidates for found in searches):
        raise typer.Exit(1)


def _one_size(
    store: "Store", request: "PlanRequest", top: int | None, verbose: bool, as_json: bool
) -> list["Search"]:
    from pipeline.report.plan_screen import next_command, print_answer, print_other_notes
    from pipeline.report.plan_terms import print_gap
    from pipeline.report.terminal import notice, print_json, print_warnings, say
    from pipeline.workflows.plan import plan
    from pipeline.workflows.plan_documents import planned_json

    planned = plan(store, request)
    found = planned.search
    notes = print_warnings(found.result.notes)
    if as_json:
        print_json(planned_json(planned))
    else:
        print_answer(found, top, verbose)
        if planned.today:
            print_gap(found.problem.job, planned.today, found.result.recommended, by_term=verbose)
    print_other_notes(notes, verbose)
    (notice if as_json else say)(next_command(found))
    return [found]


def _sweep(
    store: "Store", request: "PlanRequest", top: int | None, verbose: bool, as_json: bool
) -> list["Search"]:
    from pipeline.report.plan_screen import print_other_notes
    from pipeline.report.plan_sweep import next_after_sweep, print_sweep, sweep_notes
    from pipeline.report.terminal import notice, print_json, print_warnings, say
    from pipeline.workflows.plan import plan_sizes
    from pipeline.workflows.plan_documents import sweep_json

    outcomes = plan_sizes(store, request)
    notes = print_warnings(sweep_notes(outcomes))
    if as_json:
        print_json(sweep_json(outcomes))
    else:
        print_sweep(outcomes)
    print_other_notes(notes, verbose, verdicts=True)
    (notice if as_json else say)(next_after_sweep(outcomes))
    return [found for found in outcomes.values() if not isinstance(found, str)]
