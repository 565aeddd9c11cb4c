"""Gives a command the options that `planning/options.py` declares for it."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from pipeline.commands.options import declared, parse_pairs
from pipeline.planning.options import Pairs, PlanRequest
from pipeline.spec.option import SIMULATE, options_of
from pipeline.spec.recipe import Training

Command = TypeVar("Command", bound=Callable[..., None])

_JOB_FILE = typer.Option("--job", metavar="FILE.toml", help="These options in a file. Those given here win.")


def takes(*names: str, of: str | None = None) -> Callable[[Command], Command]:
    """Adds the named options, or all those `of` a command, to a function that ends in `**given`."""
    known = options_of(PlanRequest)
    # The help names what is planned before how it is trained.
    ordered = sorted(known, key=lambda name: name in options_of(Training))
    added = [
        _parameter(
            name, str if known[name][1].read else known[name][0], declared(name, single=of == SIMULATE)
        )
        for name in ordered
        if name in names or of in known[name][1].commands
    ]
    added += [_parameter("job", Path | None, _JOB_FILE)] if of else []

    def decorate(command: Command) -> Command:
        own = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        first = [each for each in own if each.kind != each.KEYWORD_ONLY]
        parameters = [*first, *added, *own[len(first) :]]
        vars(command)["__signature__"] = signature(command).replace(parameters=parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(name: str, kind: Any, option: Any) -> Parameter:
    """Whatever takes several forms in a program is text on a command line."""
    if kind not in (bool | None, int | None, float | None, Path | None):
        kind = list[str] | None if kind == Pairs else str | None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def read_pairs(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with each repeated KEY=VALUE option as a mapping."""
    flags = {
        name: option.flag or "" for name, (kind, option) in options_of(PlanRequest).items() if kind == Pairs
    }
    return {
        name: parse_pairs(value, flags[name]) if name in flags else value for name, value in given.items()
    }


def request_of(given: Mapping[str, Any]) -> PlanRequest:
    from pipeline.workflows.job_file import request_from

    options = read_pairs(given)
    job_file = options.pop("job")
    return request_from(options, job_file)
