"""Reads a table of measured training runs. Nearly every column is optional."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from pipeline.ingest.table import Row, find_header, keyword, read_table
from pipeline.spec.errors import InputError
from pipeline.spec.precision import GRAD_BYTES, MOMENT_BYTES, PRECISIONS
from pipeline.spec.run import MeasuredRun, Measurement, MemoryKind, RunSetup, RunStatus, Widths
from pipeline.spec.schedule import known_schedule
from pipeline.spec.strategy import DISPATCHERS, layout_string_chunks, parse_modules, parse_offload
from pipeline.spec.units import GIB

Value = TypeVar("Value")

_REQUIRED = ("global_batch",)
_ALIASES = {
    "global_batch_size": "global_batch",
    "micro_batch_size": "micro_batch",
    "seq_length": "seq_len",
    "gbs": "global_batch",
    "mbs": "micro_batch",
    "gpus": "devices",
}
_COUNTS = (
    "devices",
    "devices_per_node",
    "seq_len",
    "global_batch",
    "micro_batch",
    "nvlink_domain",
    "lora_rank",
    "packed_mean_len",
    "dp_shard",
)
_DEGREES = ("tp", "cp", "ep", "etp", "pp", "vpp", "dp")
_SWITCHES = (
    "sp",
    "flash_attention",
    "fused_cross_entropy",
    "overlap",
    "tp_overlap",
    "ep_overlap",
    "fp8_param_gather",
    "fp8_attention",
    "grouped_gemm",
    "compile",
    "qlora",
)
_WIDTH_SWITCHES = ("gated_mlp", "tied_embeddings")
_ZERO_MEANS_ABSENT = Widths._fields[Widths._fields.index("experts") :]
_LABELS = ("name", "model", "source", "sweep", "note", "cluster")
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "float32": "fp32"}
_CP_TYPES = {"ring": "ring", "p2p": "ring", "a2a": "all_to_all", "ulysses": "all_to_all"}
_OUTCOMES = ("status", "step_time_s", "peak_memory_gib", "memory_kind")
_RESTATED = ("nodes", "pp_layout", "recompute_layers")
"""Columns that say in another way what a field of the set-up holds."""
_UNREAD = ("origin", "quality")
"""For people."""
_CHOICES = {
    "precision": (*PRECISIONS, "fp16", "fp32"),
    "grad_dtype": tuple(GRAD_BYTES),
    "optimizer": tuple(MOMENT_BYTES),
    "dispatcher": DISPATCHERS,
    "moe_routing": ("forced-balance", "token-drop", "natural"),
    "task": ("pretrain", "sft", "lora"),
}
COLUMNS = frozenset(
    {*RunSetup._fields, *Widths._fields, *_LABELS, *_OUTCOMES, *_RESTATED, *_UNREAD} - {"widths", "shape"}
)


def looks_like_runs(head: str) -> bool:
    header = find_header(head, COLUMNS, _ALIASES)
    return header is not None and "global_batch" in header.columns


def read_runs(path: Path) -> tuple[list[MeasuredRun], list[str]]:
    """The runs in the file's order, and notices about the file."""
    table = read_table(path, _REQUIRED, _ALIASES)
    return [_run(row) for row in table], table.unused_notices(COLUMNS)


def _run(row: Row) -> MeasuredRun:
    labels: dict[str, Any] = {column: row.optional_text(column) for column in _LABELS}
    return MeasuredRun(_setup(row), _measurement(row), origin=f"{row.table.path.name}:{row.line}", **labels)


def _setup(row: Row) -> RunSetup:
    values: dict[str, Any] = {column: row.optional_integer(column) for column in _COUNTS + _DEGREES}
    values |= {column: row.optional_flag(column) for column in _SWITCHES}
    values |= {column: _choice(row, column, known) for column, known in _CHOICES.items()}
    # A precision of fp16 or fp32 only says that nothing runs below the dtype.
    values["dtype"] = _word(row, "dtype", _DTYPES)
    if values["precision"] in ("fp16", "fp32"):
        values |= {"dtype": values["dtype"] or values["precision"], "precision": None}
    values |= {column: _lower(row, column) for column in ("precision_detail", "lora_targets")}
    if row.has("nodes"):
        values["devices"], values["devices_per_node"] = _on_nodes(
            row, values["devices"], values["devices_per_node"]
        )
    zero = row.optional_integer("zero", minimum=0)
    if zero is not None and zero > 3:
        raise row.error("zero", f"{zero} is not a ZeRO stage. Write 0, 1, 2 or 3.")
    return RunSetup(
        framework=_name(row, "framework"),
        framework_version=row.optional_text("framework_version"),
        device=_name(row, "device"),
        inter_node_gbit_per_node=_positive(row, "inter_node_gbit_per_node"),
        allreduce_gb_per_s=_positive(row, "allreduce_gb_per_s"),
        widths=Widths(*(_width(row, column) for column in Widths._fields)),
        schedule=_schedule(row),
        zero=zero,
        layers_per_stage=_split(row),
        recompute=_recompute(row),
        recompute_modules="per-op"
        if _lower(row, "recompute_modules") == "per-op"
        else _parsed(row, "recompute_modules", parse_modules),
        offload=_parsed(row, "offload", parse_offload),
        # An older release's switch captures each layer whole.
        cuda_graphs={"yes": "partial:attn+mamba+mlp+moe", "no": "none"}.get(
            graphs := _lower(row, "cuda_graphs") or "", graphs
        )
        or None,
        cross_entropy_fusion_impl=_word(row, "cross_entropy_fusion_impl", {}),
        cp_type=_word(row, "cp_type", _CP_TYPES),
        **values,
    )


def _on_nodes(row: Row, devices: int | None, per_node: int | None) -> tuple[int | None, int | None]:
    """The devices in all and in one node: with the nodes, either gives the other."""
    nodes = row.integer("nodes")
    if devices is None:
        return per_node and nodes * per_node, per_node
    is_one_node = nodes == 1 and devices <= (per_node or devices)
    per_node = per_node or max(devices // nodes, 1)
    if not is_one_node and nodes * per_node != devices:
        raise row.error(
            "nodes", f"{nodes} nodes of {per_node} are not {devices} devices. Correct one of them."
        )
    return devices, per_node


def _measurement(row: Row) -> Measurement:
    statuses: tuple[RunStatus, ...] = get_args(RunStatus)
    kinds: tuple[MemoryKind, ...] = get_args(MemoryKind)
    step_time_s, memory_gib = _positive(row, "step_time_s"), _positive(row, "peak_memory_gib")
    if memory_gib and memory_gib > 2**20:
        raise row.error("peak_memory_gib", f"{memory_gib:g} is too large for one device. Give it in GiB.")
    return Measurement(
        status=row.optional_choice("status", statuses) or ("ok" if step_time_s else None),
        step_time_s=step_time_s,
        peak_memory_bytes=round(memory_gib * GIB) if memory_gib else None,
        memory_kind=row.optional_choice("memory_kind", kinds),
    )


def _name(row: Row, column: str) -> str | None:
    """Presets are named in lower case; a path to a device file keeps its own."""
    text = row.text(column) if row.has(column) else None
    return text.lower() if text and not text.lower().endswith(".toml") else text


def _lower(row: Row, column: str) -> str | None:
    return row.text(column).lower() if row.has(column) else None


def _choice(row: Row, column: str, known: tuple[str, ...]) -> str | None:
    word = _word(row, column, {})
    for choice in known:
        if word in (keyword(choice), choice.replace("-", "")) or (word or "").replace("_", "") == choice:
            return choice
    if word is not None:
        raise row.error(column, f"{row.cell(column)[:40]!r} is not one of {', '.join(known)}.")
    return None


def _parsed(row: Row, column: str, parse: Callable[[str, str], Value]) -> Value | None:
    try:
        return parse(row.text(column), column) if row.has(column) else None
    except InputError as error:
        raise row.error(column, str(error)) from None


def _split(row: Row) -> tuple[int, ...] | None:
    if row.has("layers_per_stage"):
        return _counts(row, "layers_per_stage")
    return _parsed(row, "pp_layout", layout_string_chunks)


def _word(row: Row, column: str, synonyms: dict[str, str]) -> str | None:
    if not row.has(column):
        return None
    word = keyword(row.text(column))
    return synonyms.get(word, word)


def _schedule(row: Row) -> str | None:
    """One that is not modelled is kept, so that the run is stored. It is only not priced."""
    text = row.text("schedule").lower() if row.has("schedule") else "none"
    return None if text == "none" else known_schedule(text) or text


def _width(row: Row, column: str) -> Any:
    if column == "layer_pattern":
        return row.optional_text(column)
    if column in _WIDTH_SWITCHES:
        return row.optional_flag(column)
    return row.optional_integer(column, minimum=0 if column in _ZERO_MEANS_ABSENT else 1)


def _positive(row: Row, column: str) -> float | None:
    value = row.optional_number(column)
    if value == 0:
        raise row.error(column, "0 is not a measurement. Leave the cell empty if there is none.")
    return value


def _counts(row: Row, column: str) -> tuple[int, ...]:
    text = re.sub(r"\A(\d+)\.0+\Z", r"\1", row.text(column).strip("[]() "))
    if not re.fullmatch(r"\d{1,9}(?:[,;|\s]+\d{1,9})*", text):
        raise row.error(column, f'{text[:40]!r} is not a list of whole numbers. Write it as "8,9,7".')
    return tuple(map(int, re.findall(r"\d+", text)))


def _recompute(row: Row) -> str | None:
    if not row.has("recompute"):
        return "selective" if row.has("recompute_modules") else None
    word = keyword(row.text("recompute"))
    if word == "full" and row.has("recompute_layers"):
        return str(row.integer("recompute_layers"))
    if word in ("none", "selective", "full"):
        return word
    try:
        return ",".join(map(str, _counts(row, "recompute")))
    except InputError:
        raise row.error(
            "recompute", f"{row.cell('recompute')[:40]!r} is not none, selective, full or a count of layers."
        ) from None
