"""Joins what a log states of its job with what the user supplies."""

from collections.abc import Mapping
from pathlib import Path

from pipeline.ingest.logs.timings import Timed
from pipeline.spec.run import MeasuredRun, RunSetup, Widths

_NEEDED = {"devices": "--nodes", "seq_len": "--seq-len", "global_batch": "--global-batch"}
_JOB = ("devices", "seq_len", "global_batch", "micro_batch", "tp", "cp", "ep", "pp", "vpp", "dp", "zero")


def completed(stated: RunSetup, supplied: RunSetup, remarks: list[str]) -> RunSetup:
    """The log wins: it is the record of what ran."""
    own, given = stated._asdict(), supplied._asdict()
    differing = [name for name in _JOB if None not in (own[name], given[name]) and own[name] != given[name]]
    if differing:
        listed = ", ".join(f"{name} {own[name]}, not {given[name]}" for name in differing)
        remarks.append(f"The log outranks what was given: it says {listed}.")
    setup = stated._replace(**{name: given[name] for name in own if own[name] in (None, Widths())})
    replica = (setup.tp or 1) * (setup.cp or 1) * (setup.pp or 1)
    if setup.devices is None and setup.dp:
        return setup._replace(devices=setup.dp * replica)
    if setup.devices and stated.dp is None and setup.tp and setup.devices % replica == 0:
        return setup._replace(dp=setup.devices // replica)
    return setup


def logged_run(
    path: Path, name: str, setup: RunSetup, timed: Timed, arguments: Mapping[str, str], remarks: list[str]
) -> tuple[MeasuredRun, list[str]]:
    """The run, and the notices about it."""
    setup = setup._replace(global_batch=timed.global_batch or setup.global_batch)
    note = " ".join(remarks) or None
    run = MeasuredRun(
        setup, timed.measured, name, note=note, origin=path.name, arguments=arguments, log=timed.log
    )
    lacking = [option for field, option in _NEEDED.items() if getattr(setup, field) is None]
    lacking += ["the layout (--tp, --pp, --micro-batch...)"] * (setup.tp is None and setup.pp is None)
    if lacking and timed.log:
        remarks = [
            *remarks,
            "Its times can be compared, but the log does not state its whole job. For predictions, ingest it "
            f"with --script, or with {', '.join(lacking)}, and --model and --device.",
        ]
    return run, [f"{name}: {remark}" for remark in remarks]
