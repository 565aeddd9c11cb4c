"""`stagewise simulate`."""

from typing import Annotated, Any

import typer

from pipeline.commands import options, plan_options
from pipeline.spec.option import SIMULATE


@plan_options.takes(of=SIMULATE)
def simulate(
    *,
    track: Annotated[
        str | None, typer.Option(hidden=True, help="Accepted as in search; nothing is logged.")
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Price one strategy, term by term and stage by stage.

    It exits with 0 whether or not the strategy fits, and stores nothing.

    Example: stagewise simulate --model llama3-70b --device h100-sxm-80gb --seq-len 8192 --nodes 8
    --global-batch 512 --tp 8 --sp --pp 4 --zero 1
    """
    request = plan_options.request_of(given)
    from pipeline.report.plan import print_candidate
    from pipeline.report.terminal import print_json, print_notes, print_warnings
    from pipeline.store.store import Store
    from pipeline.workflows.plan_documents import simulation_json
    from pipeline.workflows.simulate import run_simulate

    priced = run_simulate(Store(home), request)
    notes = print_warnings(priced.notes)
    if as_json:
        print_json(simulation_json(priced))
    else:
        print_candidate(priced.problem, priced.candidate, priced.parameters)
    print_notes(notes)
