"""The native profile folder: profile.json, blocks.csv and links.csv, or kernels.csv. Read and written
here."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from pipeline.ingest.profile_json import info_to_json, read_info
from pipeline.ingest.reader import ClusterLinks, Hints, Reader, files_in
from pipeline.ingest.table import Row, keyword, read_table
from pipeline.ingest.text import read_head
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.profile import (
    LAYER_ROLES,
    Block,
    BlockCost,
    BlockSample,
    LinkOp,
    LinkSample,
    Profile,
    Sharding,
)
from pipeline.spec.rates import ELEMENT_BYTES, Kernel, KernelSample

INFO, BLOCKS, LINKS, KERNELS = "profile.json", "blocks.csv", "links.csv", "kernels.csv"

_OPTIONAL_COSTS = tuple(BlockCost._field_defaults)
_COSTS = tuple(name for name in BlockCost._fields if name not in _OPTIONAL_COSTS)
_BLOCK_COLUMNS = ("block", "tp", "micro_batch", "seq_len", *_COSTS)
_LINK_COLUMNS = ("op", "ranks", "nodes", "bytes", "time_us")
_KERNEL_COLUMNS = ("kernel", "dtype", "count", "m", "k", "n", "time_us")
_PARTS_OF = {
    "expert_weight_bytes": "weight_bytes",
    "selective_bytes": "activation_bytes",
    "expert_activation_bytes": "activation_bytes",
}


def read_folder(folder: Path) -> Profile:
    files = files_in(folder)
    content = KERNELS if KERNELS in files else BLOCKS
    for name in (INFO, content):
        if name not in files:
            raise InputError(f"{folder} has no {name}. A profile folder needs {INFO} and {content}.")
    if KERNELS in files:
        if others := [name for name in (BLOCKS, LINKS) if name in files]:
            raise InputError(f"{folder} holds both {KERNELS} and {others[0]}. Give each a folder of its own.")
        kernels = tuple(map(_kernel, read_table(files[KERNELS], _KERNEL_COLUMNS)))
        return Profile(read_info(files[INFO], of_kernels=True), (), kernels=kernels)
    info = read_info(files[INFO])
    links = read_links(files[LINKS]) if LINKS in files else ()
    return Profile(info, _read_samples(files[BLOCKS], info.blocks), links)


def read_links(path: Path) -> tuple[LinkSample, ...]:
    return tuple(_link(row) for row in read_table(path, _LINK_COLUMNS, may_be_empty=True))


def check_replaceable(folder: Path) -> None:
    """An estimate may replace an estimate, but measurements cannot be made again from nothing."""
    files = files_in(folder) if os.path.isdir(folder) else {}  # noqa: PTH112
    if INFO in files and read_info(files[INFO], KERNELS in files).source != "estimated":
        raise InputError(f"{folder} holds a profile that is no estimate. Name another folder with -o.")


def folder_texts(profile: Profile) -> dict[str, str]:
    """By name, the files of a folder that `read_folder` reads back as this profile."""
    blocks = (
        (sample.block, *sample.sharding, sample.micro_batch, sample.seq_len, "ok" if sample.cost else "oom")
        + (sample.cost or (None,) * len(BlockCost._fields))
        for sample in profile.samples
    )
    return {
        BLOCKS: _csv(
            ("block", *Sharding._fields, "micro_batch", "seq_len", "status", *BlockCost._fields), blocks
        ),
        LINKS: _csv(LinkSample._fields, profile.links),
        INFO: json.dumps(info_to_json(profile.info), indent=2, ensure_ascii=False) + "\n",
    }


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([int(cell) if isinstance(cell, bool) else cell for cell in row] for row in rows)
    return text.getvalue()


def _read_samples(path: Path, blocks: Sequence[Block]) -> tuple[BlockSample, ...]:
    named = {block.name: block for block in blocks}
    samples = tuple(_sample(row, _block(row, named)) for row in read_table(path, _BLOCK_COLUMNS))
    check_all_measured(path, blocks, samples)
    return samples


def check_all_measured(path: Path, blocks: Iterable[Block], samples: Iterable[BlockSample]) -> None:
    """Refuse a profile in which some block has no measurement: no plan could be priced with it."""
    measured = {sample.block for sample in samples if sample.cost}
    for block in blocks:
        if block.name not in measured:
            raise InputError(
                f"{path} has no successful measurement of block {block.name}. Measure it, "
                "with a smaller micro-batch or a larger tp if it ran out of memory."
            )


def _block(row: Row, named: dict[str, Block]) -> Block:
    name = row.text("block")
    if name in named:
        return named[name]
    alike = [block for other, block in named.items() if keyword(other) == keyword(name)]
    if len(alike) != 1:
        raise row.error("block", f"{name!r} is not among the blocks of {INFO}.{did_you_mean(name, named)}")
    return alike[0]


def _sample(row: Row, block: Block) -> BlockSample:
    tp = row.integer("tp")
    sharding = Sharding(
        tp,
        row.optional_flag("sp") or False,
        row.optional_integer("cp") or 1,
        row.optional_integer("ep") or 1,
        row.optional_integer("etp") or tp,
    )
    succeeded = row.optional_choice("status", ("ok", "oom", "failed")) in ("ok", None)
    cost = _cost(row) if succeeded else None
    if cost and block.role in LAYER_ROLES and not cost.forward_us:
        raise row.error("forward_us", "a layer cannot take no time. For a failed point, set status to oom.")
    return BlockSample(block.name, sharding, row.integer("micro_batch"), row.integer("seq_len"), cost)


def _cost(row: Row) -> BlockCost:
    values = {name: row.number(name) for name in _COSTS}
    values |= {name: row.number(name) for name in _OPTIONAL_COSTS if row.has(name)}
    for part, whole in _PARTS_OF.items():
        if values.get(part, 0) > values[whole]:
            raise row.error(part, f"{row.cell(part)} is more than {whole}, of which it is a part.")
    return BlockCost(**values)


def _link(row: Row) -> LinkSample:
    sample = LinkSample(
        row.choice("op", get_args(LinkOp)),
        row.integer("ranks", minimum=2),
        row.integer("nodes"),
        row.integer("bytes"),
        row.number("time_us"),
        row.optional_flag("assumed") or False,
    )
    if sample.nodes > sample.ranks:
        raise row.error("nodes", f"{sample.ranks} ranks cannot sit on {sample.nodes} nodes.")
    if not sample.time_us:
        raise row.error("time_us", "a transfer cannot take no time. Correct it, or remove the row.")
    return sample


def _kernel(row: Row) -> KernelSample:
    count, m, k, n = (row.integer(name) for name in ("count", "m", "k", "n"))
    kernel, dtype = row.choice("kernel", get_args(Kernel)), row.choice("dtype", tuple(ELEMENT_BYTES))
    if not row.number("time_us"):
        raise row.error("time_us", "a kernel cannot take no time. Correct it, or remove the row.")
    if kernel in get_args(LinkOp) and count < 2:
        raise row.error("count", "a collective needs at least 2 ranks.")
    return KernelSample(
        kernel, dtype, count, m, k, n, row.number("time_us"), row.optional_flag("includes_cast") or False
    )


def _recognises(file: Path) -> bool:
    name = file.name.lower()
    # Tracing tools write a profile.json too.
    return name in (BLOCKS, LINKS, KERNELS) or (name == INFO and '"blocks"' in read_head(file))


def _read(folder: Path, hints: Hints) -> list[Profile | ClusterLinks]:
    files = files_in(folder)
    describes_blocks = BLOCKS in files or (INFO in files and _recognises(files[INFO]))
    if LINKS in files and KERNELS not in files and not describes_blocks:
        return [ClusterLinks(tuple(map(_link, read_table(files[LINKS], _LINK_COLUMNS))))]
    profile = read_folder(folder)
    table = (
        read_table(files[KERNELS], _KERNEL_COLUMNS)
        if profile.kernels
        else read_table(files[BLOCKS], _BLOCK_COLUMNS)
    )
    for doubt in table.doubts(KernelSample._fields if profile.kernels else BlockCost._fields):
        hints.notify(doubt)
    return [profile]


READER = Reader(
    "native",
    _recognises,
    _read,
    source=lambda file: file.parent,
    companion=lambda _, file: file.name.lower() == INFO,
)
