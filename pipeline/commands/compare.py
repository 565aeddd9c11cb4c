"""`stagewise compare`."""

from typing import Annotated, Any

import typer

from pipeline.commands import compare_options, options, plan_options
from pipeline.spec.option import COMPARE


@plan_options.takes(of=COMPARE)
def compare(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="A B [C...]", help="Profiles, searches (SEARCH[:RANK]), runs, traces or clusters."
        ),
    ],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit with 1 if one is this much slower than A, and not from noise."
        ),
    ] = None,
    candidate: compare_options.Candidate = None,
    *,
    kind: compare_options.Kind = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Say what differs between A and each of the others, and why a step got slower.

    Logs are compared by their timers and stalls, traces by kernel class, and clusters by their links and
    kernel rates. One run or trace alone is set beside its plan.

    Profiles are compared block by block and link by link. Given a job (--nodes and --global-batch, or a
    --script) or a --candidate, one plan is priced under each, and the change in step time is split into
    parts that sum to it. The plan is the best under A unless you spell one out.

    Example: stagewise compare old new --nodes 8 --global-batch 512 --fail-above 5%
    """
    request = plan_options.request_of(given)
    from pipeline.history.comparison import parse_threshold, regressions
    from pipeline.report.comparison import comparisons_json, print_comparisons, print_gate
    from pipeline.report.terminal import print_json
    from pipeline.store.store import Store
    from pipeline.workflows import compare as workflow

    threshold = None if fail_above is None else parse_threshold(fail_above)
    comparisons = workflow.compare(Store(home), names, request, candidate=candidate, kind=kind)
    failures = None if threshold is None else [regressions(each, threshold) for each in comparisons]
    if as_json:
        print_json(comparisons_json(comparisons, failures))
    else:
        print_comparisons(comparisons)
    if threshold is not None and failures is not None:
        print_gate(comparisons, failures, threshold)
        if any(failures):
            raise typer.Exit(1)
