"""`stagewise curves`."""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.spec.checks import check_size, parse_length


def _length(text: str) -> int:
    check_size("--seq-len", length := parse_length(text))
    return length


def curves(
    profile: Annotated[str, typer.Argument(metavar="PROFILE", help="A name, NAME@VERSION or id.")],
    block: Annotated[str | None, typer.Option(metavar="NAME", help="Only this block.")] = None,
    tp: Annotated[int | None, typer.Option(min=1, help="Only this tensor-parallel size.")] = None,
    micro_batch: Annotated[
        int | None,
        typer.Option(min=1, max=2**20, help="Read the curves at this micro-batch, measured or not."),
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(parser=_length, metavar="N", help="Likewise for a sequence length.")
    ] = None,
    extrapolate: Annotated[
        bool, typer.Option("--extrapolate", help="Read beyond the measured range.")
    ] = False,
    links: Annotated[bool, typer.Option("--links", help="List every point of the links instead.")] = False,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Show a profile's cost curves, with each point's spread and what it rests on.

    Example: stagewise curves demo-old --block layer --tp 8
    """
    from pipeline.report.curves import curves_json, print_curves
    from pipeline.report.terminal import notice, print_json
    from pipeline.store.profiles import find_profile, load_curves
    from pipeline.store.store import Store
    from pipeline.workflows.curves import read_points, select_points

    store = Store(home)
    with store.read():
        found = find_profile(store, profile)
        stored = load_curves(store, found.profile_id)
    for text in found.notices:
        notice(text)
    shown = read_points(select_points(stored, block, tp), micro_batch, seq_len, extrapolate, notice)
    if as_json:
        print_json(curves_json(found.profile_id, found.info, shown))
    else:
        print_curves(found.profile_id, found.info, shown, links)
