"""What `stagewise profile` prints."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pipeline.profiler.worker.progress import Progress
from pipeline.report.terminal import WIDTH, notice, print_notes, print_table, say
from pipeline.spec.rates import COMPUTE_KERNELS, KernelSample
from pipeline.spec.units import KIB, MIB

_SECONDS_BETWEEN_LINES = 5
_MOST_ROWS = 60


class _Outcome(Protocol):
    @property
    def profile_id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def folder(self) -> Path | None: ...
    @property
    def notes(self) -> Sequence[str]: ...
    @property
    def source(self) -> str: ...
    @property
    def points(self) -> Sequence[Any]: ...
    @property
    def link_points(self) -> int: ...
    @property
    def resumed_points(self) -> int: ...
    @property
    def kernels(self) -> Sequence[KernelSample]: ...


def progress_printer() -> Callable[[Progress], None]:
    """One line that is rewritten on a terminal; in a log, a line every few seconds."""
    printed_s = -float("inf")

    def show(progress: Progress) -> None:
        nonlocal printed_s
        if sys.stderr.isatty():
            # The cursor goes back to the start, so whatever is printed next covers the line.
            text = "" if progress.problem or progress.done == progress.total else progress.describe()
            print(f"\x1b[K{text[: WIDTH - 21]}", end="\r", file=sys.stderr, flush=True)
        elif time.monotonic() - printed_s > _SECONDS_BETWEEN_LINES and not progress.problem:
            printed_s = time.monotonic()
            notice(progress.describe())
        if progress.problem:
            notice(progress.problem)

    return show


def outcome_json(outcome: _Outcome) -> dict[str, Any]:
    keys = ("profile_id", "name", "source", "folder", "link_points", "resumed_points", "notes")
    points = [
        {**one.point._asdict(), "status": one.status, **one.figures, "detail": one.detail}
        for one in outcome.points
    ]
    return {
        **{key: getattr(outcome, key) for key in keys},
        "points": points,
        "kernels": [one._asdict() for one in outcome.kernels],
    }


def _row(result: Any, traced: bool, unit_bytes: int) -> list[str | None]:
    figures = result.figures
    if result.status != "ok":
        return [result.point.describe(), result.status, *[None] * (4 + traced)]
    times = [f"{figures[name] / 1e3:,.2f}" for name in ("forward_us", "backward_us")]
    sizes = [
        f"{figures[name] / unit_bytes:,.1f}"
        for name in ("weight_bytes", "activation_bytes", "workspace_bytes")
    ]
    return [result.point.describe(), *times, *sizes, *([f"{figures['flops']:.3e}"] if traced else [])]


def _print_kernels(outcome: _Outcome) -> None:
    say(f"Stored the kernel rates {outcome.name} ({outcome.profile_id}), from {len(outcome.kernels)} sizes.")
    say()
    kinds: dict[tuple[str, str], list[float]] = {}
    for sample in outcome.kernels:
        kinds.setdefault((sample.kernel, sample.dtype), []).append(sample.work / sample.time_us)
    rows = []
    for (kernel, dtype), per_us in kinds.items():
        large = max(per_us) >= 1e6
        unit, scale = ("TFLOP/s", 1e6) if large else ("GFLOP/s", 1e3)
        unit, scale = (unit, scale) if kernel in COMPUTE_KERNELS else ("GB/s", 1e3)
        rates = (f"{pick(per_us) / scale:,.1f}" for pick in (min, max))
        rows.append((kernel.replace("_", " "), dtype, len(per_us), *rates, unit))
    print_table(("kernel", "dtype", "sizes", "slowest", "fastest", ""), rows, left=(0, 1, 5))
    say(f"\nNext: stagewise search --profile {outcome.name} --model MODEL ...")
    print_notes(outcome.notes)


def print_outcome(outcome: _Outcome) -> None:
    if outcome.kernels:
        _print_kernels(outcome)
        return
    traced, points = outcome.source == "estimated", outcome.points
    shown = list(points)
    if len(shown) > _MOST_ROWS:
        least = min((one.point.seq_len, one.point.micro_batch) for one in points)
        shown = [one for one in points if (one.point.seq_len, one.point.micro_batch) == least]
    times = ["forward\nest. ms", "backward\nest. ms"] if traced else ["forward\nms", "backward\nms"]
    small = all(one.figures.get("weight_bytes", 0) < 10 * MIB for one in points)
    unit, unit_bytes = ("KiB", KIB) if small else ("MiB", MIB)
    headers = [
        "point",
        *times,
        *(f"{part}\n{unit}" for part in ("weights", "saved", "workspace")),
        *(["FLOPs"] if traced else []),
    ]
    order = list(dict.fromkeys(one.point.block for one in points))
    print_table(
        headers,
        [
            _row(one, traced, unit_bytes)
            for one in sorted(shown, key=lambda one: order.index(one.point.block))
        ],
    )
    ok, full, failed = (sum(one.status == status for one in points) for status in ("ok", "oom", "failed"))
    counts = [
        (ok, f"block points {'traced' if traced else 'measured'}"),
        (outcome.link_points, "link points"),
        (full, "out of memory"),
        (failed, "failed"),
        (outcome.resumed_points, "from an earlier run"),
        (len(points) - len(shown), "not shown (see --json)"),
    ]
    say(
        f"\nStored the profile {outcome.name} ({outcome.profile_id}): "
        + ", ".join(f"{n} {text}" for n, text in counts if n)
        + "."
    )
    if outcome.folder:
        retry = " To try the failed points again, rerun with that folder as --output." if failed else ""
        say(f"Its files and the workers' logs are in {outcome.folder}.{retry}")
    print_notes(outcome.notes)
