"""What traces say, in sentences and tables."""

import re
from collections.abc import Sequence
from statistics import fmean

from pipeline.history.ranks import Awaited, awaited_rank
from pipeline.history.step import StepChange
from pipeline.history.traces import KernelChange, TraceChange
from pipeline.report.ingest import counted
from pipeline.report.table import Table, signed
from pipeline.report.terminal import duration
from pipeline.spec.trace import IDLE, TracedJob

_MOST_KERNELS = 12
_LONGEST_NAME = 54
_MOST_RANKS = 8
_STANDS_OUT = 0.02
"""Of the step time."""


def kernel_label(kernel: str, kernel_class: str) -> str:
    """Without the namespaces that every second kernel starts with."""
    name = re.sub(r"at::native::|\(anonymous namespace\)::|cutlass::(device_kernel|Kernel2?)<", "", kernel)
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
    return f"the host in {name}" if kernel_class == IDLE else name


def awaited_sentence(late: Awaited, job: str | None = None) -> str:
    steps = f"in {late.late_steps} of {counted(late.steps, 'step')}"
    others = f"In {job} the other ranks" if job else "The other ranks"
    text = f"{others} wait for rank {late.rank}: {duration(late.wait_s)} a step, {steps}."
    if late.excess_s > 0:
        where = "idle" if late.kernel_class == IDLE else f"in {late.kernel_class}"
        kernel = f" ({kernel_label(late.kernel, late.kernel_class)})" if late.kernel else ""
        text += f" It spends {duration(late.excess_s)} more {where} than they do{kernel}."
    if late.world_size and late.traced_ranks < late.world_size:
        text += (
            f" Only {late.traced_ranks} of {late.world_size} ranks are traced, so another may be later still."
        )
    return text


def trace_sentences(change: TraceChange, step: StepChange, names: Sequence[str]) -> list[str]:
    found = _about_kernels(change, step)
    if change.of_one_job:
        late = change.awaited[1]
        return [
            awaited_sentence(late) if late else "They are ranks of one job, and neither waits for the other."
        ]
    found += [
        awaited_sentence(late, name)
        for late, name in zip(change.awaited[::-1], names[::-1], strict=True)
        if late
    ]
    if any(change.awaited) or any(len(ranks) > 1 for ranks in change.ranks):
        sides = [_ranks(ranks) for ranks in change.ranks]
        found.append(f"The times are those of {' and of '.join(dict.fromkeys(sides))}.")
    return found


def _about_kernels(change: TraceChange, step: StepChange) -> list[str]:
    """The kernel behind the largest part; or one that stands out although the whole step does not."""
    if step.noise_s:
        slower = (
            each for each in change.kernels if each.after_s - each.before_s > _STANDS_OUT * step.before_s
        )
        return [f"Beyond its own noise, though, {_describe(each)}." for each in slower][:1]
    moved = [each for each in step.changes if each.change_s * step.total_s > 0]
    leader = next((each.term for each in sorted(moved, key=lambda each: each.within_spread)), None)
    return [
        f"In {leader}, {_describe(each)}."
        for each in change.kernels
        if each.kernel_class == leader and (each.after_s - each.before_s) * step.total_s > 0
    ][:1]


def _describe(kernel: KernelChange) -> str:
    name = kernel_label(kernel.kernel, kernel.kernel_class)
    if kernel.verdict in ("appeared", "vanished"):
        return f"{name} {kernel.verdict}, at {duration(kernel.before_s + kernel.after_s)} a step"
    same_calls = round(kernel.calls_before) == round(kernel.calls_after)
    calls = (
        "" if same_calls else f", in {kernel.calls_after:,.0f} calls instead of {kernel.calls_before:,.0f}"
    )
    return f"{name} goes from {duration(kernel.before_s)} to {duration(kernel.after_s)} a step{calls}"


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return (
        f"ranks {', '.join(map(str, ranks))}, averaged"
        if len(ranks) <= _MOST_RANKS
        else f"{len(ranks):,} ranks, averaged"
    )


def classes_table(change: TraceChange) -> Table:
    rows: list[tuple[object, ...]] = [
        (each.kernel_class, *map(duration, each[1:])) for each in change.classes
    ]
    return Table(
        ("kernel class, a step", "before", "after", "exposed before", "exposed after", "noise"), rows, (0,)
    )


def kernels_table(change: TraceChange) -> Table:
    rows: list[tuple[object, ...]] = [
        (
            kernel_label(each.kernel, each.kernel_class),
            each.kernel_class,
            duration(each.before_s),
            signed(each.after_s - each.before_s),
            each.verdict,
        )
        for each in change.kernels[:_MOST_KERNELS]
    ]
    if rest := change.kernels[_MOST_KERNELS:]:
        rows.append(
            (f"{len(rest)} more", "", "", signed(sum(each.after_s - each.before_s for each in rest)), "")
        )
    return Table(("kernel", "class", "before", "change", ""), rows, (0, 1, 4))


def describe_traces(job: TracedJob) -> str:
    """For `ingest`."""
    steps, first = [step for trace in job.traces for step in trace.steps], job.traces[0]
    step_s = fmean(step.step_time_s for step in steps)
    compute, comm = (
        fmean(getattr(step.totals, name) for step in steps) / step_s if step_s else 0.0
        for name in ("compute_s", "exposed_comm_s")
    )
    ranks = f"rank {first.rank}" if len(job.traces) == 1 else counted(len(job.traces), "rank")
    ranks += f" of {first.world_size}" if first.world_size else ""
    text = f"{ranks}, {counted(len(first.steps), 'step')} of {duration(step_s)}: {compute:.0%} compute, "
    text += f"{comm:.0%} exposed communication"
    late = awaited_rank(job.traces)
    return f"{text}. {awaited_sentence(late)}" if late else text
