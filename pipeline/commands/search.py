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
    top: Annotated[int, typer.Option(min=1, help="Rows to print.")] = 10,
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Rank the ways to split a training job, fastest first.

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
    searches = run(store, request, top, as_json)
    for found in searches:
        track_search(store, found.search_id, track)
    if not any(found.result.candidates for found in searches):
        raise typer.Exit(1)


def _one_size(store: "Store", request: "PlanRequest", top: int, as_json: bool) -> list["Search"]:
    from pipeline.report.plan import print_flags, print_ranking
    from pipeline.report.plan_sweep import budget, print_budget
    from pipeline.report.plan_terms import print_gap
    from pipeline.report.terminal import notice, print_json, print_notes, say, short_id
    from pipeline.workflows.plan import plan
    from pipeline.workflows.plan_documents import planned_json

    planned = plan(store, request)
    found, today = planned.search, planned.today
    job, best = found.problem.job, next(iter(found.result.candidates), None)
    if as_json:
        print_json(planned_json(planned, request))
    else:
        print_ranking(found, top)
        print_budget(budget(found, request.token_budget, request.price))
        if today:
            say()
            print_gap(job, today, best)
        if best:
            say()
            print_flags(found.problem, best)
        say()
    print_notes(found.result.notes)
    short = short_id(found.search_id)
    why = f"sql --named rejection_reasons --param search={short}"
    hint = f"show {short}:1, export {short}:1, report {short}" if best else why
    (notice if as_json else say)(f"Stored as search {found.search_id}.\nNext: stagewise {hint}")
    return [found]


def _sweep(store: "Store", request: "PlanRequest", top: int, as_json: bool) -> list["Search"]:
    from pipeline.report.plan_sweep import print_sweep, sweep_notes, sweep_rows
    from pipeline.report.terminal import print_json, print_notes
    from pipeline.workflows.plan import plan_sizes
    from pipeline.workflows.plan_documents import searches_by_size, sweep_json

    outcomes = plan_sizes(store, request)
    by_size = searches_by_size(outcomes)
    searches = [found for found in by_size.values() if not isinstance(found, str)]
    if as_json:
        print_json(sweep_json(outcomes, request))
    else:
        print_sweep(sweep_rows(by_size, request.token_budget, request.price))
    print_notes(sweep_notes(by_size))
    return searches
