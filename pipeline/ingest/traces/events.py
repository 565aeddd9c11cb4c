"""Keeps of a trace's events only what is needed, in columns: some 50 bytes an event."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.ingest.traces.shapes import Collective, Shape, collective_of, has_shape, shape_of
from pipeline.ingest.traces.stream import events_of
from pipeline.spec.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]
Value = TypeVar("Value", bound=Hashable)

KERNEL, COPY, LAUNCH, OPERATOR, ANNOTATION = range(5)
_KINDS = {
    **dict.fromkeys(("kernel",), KERNEL),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), COPY),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "privateuse1_runtime"), LAUNCH),
    **dict.fromkeys(("cpu_op", "operator"), OPERATOR),
    **dict.fromkeys(("user_annotation",), ANNOTATION),
}
"""By Kineto's category in lower case; the short ones are from before torch 1.12."""
_LONGEST_NAME = 400
_LATEST_US = 1e17
_NO_ARGUMENTS: dict[str, Any] = {}


class Numbered(dict[Value, int], Generic[Value]):
    """Gives each distinct value the next number."""

    def __missing__(self, value: Value) -> int:
        self[value] = len(self)
        return self[value]


class Columns(NamedTuple):
    kind: Ints
    name: Ints
    start_us: Floats
    end_us: Floats
    thread: Ints
    """For a kernel or a copy, its device."""
    correlation: Ints
    """Joins device work to the call that launched it; -1 if there is none."""
    external: Ints
    """Joins a kernel to its operator."""
    detail: Ints
    """An operator's shape or a kernel's collective; -1 if there is none."""

    def where(self, chosen: Mask | Ints) -> "Columns":
        return Columns(*(column[chosen] for column in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Events:
    header: dict[str, Any]
    columns: Columns
    """In the order of their starts; of two that start together, the longer comes first."""
    names: list[str]
    details: list[Shape | Collective]


def read_events(path: Path) -> Events:
    header: dict[str, Any] = {}
    names, threads, details = Numbered[str](), Numbered[Any](), Numbered[Shape | Collective]()
    small, ids, times = array("i"), array("q"), array("d")
    for number, event in enumerate(events_of(path, header), 1):
        try:
            if event.get("ph") != "X" or (kind := _KINDS.get(event.get("cat", "").lower())) is None:
                continue
            name, args = event["name"][:_LONGEST_NAME], event.get("args") or _NO_ARGUMENTS
            detail: Shape | Collective | None = None
            if kind == KERNEL and "Collective name" in args:
                detail = collective_of(args)
            elif kind == OPERATOR and has_shape(name):
                detail = shape_of(name, args)
            start_us, time_us = float(event["ts"]), float(event["dur"])
            if not (abs(start_us) < _LATEST_US and abs(time_us) < _LATEST_US):
                raise ValueError("its time is not finite")
            if time_us < 0 or start_us == time_us == 0:
                continue  # What Kineto writes for an event whose end, or whose times, it lost.
            thread = (
                args.get("device", event.get("pid")) if kind <= COPY else (event.get("pid"), event.get("tid"))
            )
            ids.extend((int(args.get("correlation", -1)), int(args.get("External id", -1))))
            small.extend((kind, names[name], threads[thread], -1 if detail is None else details[detail]))
            times.extend((start_us, start_us + time_us))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"{path}, event {number:,}: not an event of the PyTorch profiler ({cause}). "
                "Give the file as export_chrome_trace wrote it."
            ) from None
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{path} has an event whose name is not text. Give the file as the profiler wrote it."
        )
    kinds, name_ids, thread_ids, detail_ids = np.frombuffer(small, np.intc).reshape(-1, 4).T
    correlations, externals = np.frombuffer(ids, np.int64).reshape(-1, 2).T
    starts, ends = np.frombuffer(times).reshape(-1, 2).T
    read = Columns(
        kinds.astype(np.int8), name_ids, starts, ends, thread_ids, correlations, externals, detail_ids
    )
    columns = read.where(np.lexsort((-ends, starts)))
    # JSON can spell half a surrogate pair, which the store cannot hold.
    clean = [name.encode(errors="replace").decode().replace("\0", "?") for name in names]
    return Events(header, columns, clean, list(details))


def look_up(keys: Ints, known: Ints) -> Ints:
    """For each key, its place in `known`, or -1. Negative keys mean none."""
    if not known.size:
        return np.full(keys.size, -1, np.int64)
    order = np.argsort(known, kind="stable")
    places = order[np.minimum(np.searchsorted(known, keys, sorter=order), known.size - 1)]
    return np.where((known[places] == keys) & (keys >= 0), places, -1)
