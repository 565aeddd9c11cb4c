"""Writes a journal out as a native profile folder."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any, Iterable, Iterator

from pipeline.profiler.worker.journal import Journal
from pipeline.profiler.worker.plan import KernelPoint, Plan, Point, Transfer

TIME_COLUMNS = (
    "forward_us",
    "backward_us",
    "optimizer_us",
    "selective_us",
    "expert_us",
    "weight_gradient_us",
)
SIZE_COLUMNS = (
    "output_bytes",
    "weight_bytes",
    "activation_bytes",
    "workspace_bytes",
    "expert_weight_bytes",
    "selective_bytes",
    "expert_activation_bytes",
    "flops",
)


def block_results(journal: Journal) -> dict[Point, dict[str, Any]]:
    """Each point's record, with the buffers that the framework keeps for good added to its workspace.

    Those buffers (the attention mask, Megatron's scratch space) are there whichever block runs, so every
    block of a setting is charged with the largest that any of them left.
    """
    records = {task: record for task, record in journal.results.items() if isinstance(task, Point)}

    def company(point: Point) -> tuple[int, ...]:
        return point.tp, point.sp, point.cp, point.micro_batch, point.seq_len

    held_bytes: dict[tuple[int, ...], int] = {}
    for point, record in records.items():
        own = record.get("sizes", {}).get("held_bytes", 0)
        held_bytes[company(point)] = max(own, held_bytes.get(company(point), 0))
    for point, record in records.items():
        if record["status"] == "ok":
            workspace_bytes = record["sizes"]["workspace_bytes"] + held_bytes[company(point)]
            records[point] = {**record, "sizes": {**record["sizes"], "workspace_bytes": workspace_bytes}}
    return records


def _block_rows(journal: Journal) -> Iterator[dict[str, Any]]:
    for point, record in block_results(journal).items():
        row = {**point._asdict(), "sp": int(point.sp), "status": record["status"]}
        if record["status"] != "ok":
            yield {**row, "detail": record["detail"]}
            continue
        times = record["times"]
        for values in zip(*times.values()):
            yield {**row, **record["sizes"], **dict(zip(times, values))}


def _timed_rows(journal: Journal, kind: type[Transfer] | type[KernelPoint]) -> Iterator[dict[str, Any]]:
    for task, record in journal.results.items():
        if isinstance(task, kind) and record["status"] == "ok":
            for time_us in record["times"]["time_us"]:
                yield {**task._asdict(), "time_us": time_us}


def _csv_text(columns: Iterable[str], rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _replace_file(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _kernels_left_out(journal: Journal) -> list[str]:
    """The kinds of kernel of which no size could be timed."""
    records = {task: one for task, one in journal.results.items() if isinstance(task, KernelPoint)}
    timed = {task[:2] for task, one in records.items() if one["status"] == "ok"}
    missing = {task[:2]: one["detail"] for task, one in records.items() if task[:2] not in timed}
    return [f"{kernel} in {dtype} was not timed: {detail}" for (kernel, dtype), detail in missing.items()]


def profile_document(plan: Plan, journal: Journal) -> dict[str, Any]:
    """The plan's word wins over the worker's, since the user typed it."""
    found = journal.environment
    document = {"format": 1, "source": "measured", **found, **plan.info}
    document["tags"] = {**found["tags"], **plan.info.get("tags", {})}
    document["notes"] = [*plan.info.get("notes", []), *found["notes"], *_kernels_left_out(journal)]
    if plan.kernels:
        document.pop("devices_per_node", None)  # The devices that were used need not be a whole node.
        device = "-".join(str(document["device"]).lower().split())
        document.setdefault("name", f"{device}-kernels")
    return document


def write_profile_folder(plan: Plan, journal: Journal) -> None:
    folder = journal.path.parent
    blocks, links = list(_block_rows(journal)), list(_timed_rows(journal, Transfer))
    kernels = list(_timed_rows(journal, KernelPoint))
    if plan.kernels:
        sizes = {"dtype": "bf16", "k": 1, "n": 1}
        kernels += [
            {**row, **sizes, "kernel": row["op"], "count": row["ranks"], "m": row["bytes"]} for row in links
        ]
        links = []
    if blocks:
        columns = (*Point._fields, "status", *TIME_COLUMNS, *SIZE_COLUMNS, "detail")
        _replace_file(folder / "blocks.csv", _csv_text(columns, blocks))
    if links:
        _replace_file(folder / "links.csv", _csv_text((*Transfer._fields, "time_us"), links))
    if kernels:
        _replace_file(folder / "kernels.csv", _csv_text((*KernelPoint._fields, "time_us"), kernels))
    if blocks or links or kernels:
        _replace_file(folder / "profile.json", json.dumps(profile_document(plan, journal), indent=2) + "\n")
