"""A measured run in one line."""

from pipeline.report.terminal import duration
from pipeline.spec.run import MeasuredRun, RunSetup
from pipeline.spec.schedule import INTERLEAVED, ONE_F_ONE_B
from pipeline.spec.units import MIB

_ENDINGS = {"oom": "out of memory", "failed": "failed", "unfinished": "no finished step"}


def describe_layout(setup: RunSetup) -> str:
    """What a run states of its layout, as 'tp4 pp2 dp8 mb1'."""
    degrees = {"tp": setup.tp, "cp": setup.cp, "ep": setup.ep, "pp": setup.pp, "vpp": setup.vpp}
    shown = {name: size for name, size in degrees.items() if size != 1 or name in ("tp", "pp")}
    shown |= {"dp": setup.dp, "mb": setup.micro_batch, "zero": setup.zero or None}
    words = [f"{name}{size}" for name, size in shown.items() if size is not None]
    return " ".join(
        words if setup.schedule in (None, ONE_F_ONE_B, INTERLEAVED) else [*words, f"{setup.schedule}"]
    )


def describe_run(run: MeasuredRun) -> str:
    measured = run.measured
    batch = run.setup.global_batch
    parts = [part for part in (describe_layout(run.setup), batch and f"global batch {batch}") if part]
    if measured.step_time_s:
        over = f" (median of {measured.steps:,})" if measured.steps else ""
        parts.append(f"{duration(measured.step_time_s)} a step{over}")
    if measured.mean_step_time_s and (measured.steps or 0) > 1:
        parts.append(f"mean {duration(measured.mean_step_time_s)}")
    if run.log and run.log.timers:
        parts.append(f"{len(run.log.timers)} timers")
    if measured.peak_memory_bytes:
        parts.append(f"{measured.peak_memory_bytes / MIB:,.2f} MiB {measured.memory_kind or 'at the peak'}")
    if measured.status in _ENDINGS:
        parts.append(_ENDINGS[measured.status])
    return ", ".join(parts)
