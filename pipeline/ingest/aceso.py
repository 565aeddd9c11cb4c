"""A profile folder of Aceso (Microsoft, EuroSys 2024): operators of GPT models, and collectives."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from pipeline.ingest.block_rows import COST_COLUMNS, P2P_FILES, block_cost, dense_blocks, read_p2p, to_bytes
from pipeline.ingest.native import check_all_measured
from pipeline.ingest.reader import Hints, Reader, files_in
from pipeline.ingest.table import Row, keyword, read_table
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.profile import BlockCost, BlockSample, LinkOp, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.units import DTYPE_BYTES

_OPERATORS = re.compile(
    r"(?P<model>gpt_.+)_mbs(?P<micro_batch>[1-9]\d{0,6})_tp(?P<tp>[1-9]\d{0,6})_algo(?P<algo>\d+)\.csv", re.I
)
_COLLECTIVE = r"_(all_reduce|all_gather|reduce_scatter|all_to_all)_([2-9]|[1-9]\d{1,6})gpus\.csv"
_FAILURE_MARK = 1e7
_SKIPPED_OR_FAILED_MS = (1e9, 1e6)
_OUTER_BLOCKS = {
    "encoder_embedding": "embedding",
    "final_layernorm": "final_norm",
    "gpt_post_process": "head",
}
_LAYER_OPERATORS = 13
_ATTENTION_SCORES = ("enc_attention_score", "enc_attention_softmax", "enc_attention_dropout")

_DTYPE = "fp16"
_PUBLISHED_SEQ_LEN = 2048
_PUBLISHED_DEVICE = "v100-sxm-32gb"
_PUBLISHED_SIZES = {"gpt_1_3b": (24, 2048, 32), "gpt_13b": (40, 5120, 40)}
"""Layers, hidden size and heads of the models whose measurements Aceso's authors published."""


def read_aceso(folder: Path, hints: Hints) -> list[Profile]:
    """One profile for each model in the folder."""
    matches = (_OPERATORS.fullmatch(path.name) for path in files_in(folder).values())
    models = {match["model"].lower(): match["model"] for match in matches if match}
    return [_read_model(folder / model, hints) for model in models.values()]


def _read_model(prefix: Path, hints: Hints) -> Profile:
    """`prefix` is the folder, and what the model's file names start with."""
    files = files_in(prefix.parent)
    tables = _operator_tables(files)
    costs = {point: _read_operators(path) for point, path in tables.get(prefix.name.lower(), {}).items()}
    if not costs:
        raise InputError(f"{prefix}_*: no algo0 file. Only those hold Megatron's way of splitting a layer.")
    name = re.sub(r"(?<=\d)_(?=\d)", ".", prefix.name.lower()).replace("_", "-")
    hidden, seq_len = _sizes(costs) or (None, None)
    shape = _published_shape(prefix.name.lower(), name, hidden)
    if shape and not hints.device:
        hints.notify(f"Aceso's files name no device; its authors' {_PUBLISHED_DEVICE} is assumed (--device).")
    layers = shape.layers if shape else _given_layers(prefix, hints, tables)
    seq_len = seq_len or hints.seq_len
    if seq_len is None:
        raise InputError(f"{prefix}_*: the files do not show the sequence length. Give it with --seq-len.")
    samples = tuple(
        BlockSample(block, Sharding(tp=tp, etp=tp), micro_batch, seq_len, cost)
        for (tp, micro_batch), blocks in sorted(costs.items())
        for block, cost in blocks.items()
    )
    info = ProfileInfo(
        name=prefix.name,
        model=name,
        blocks=dense_blocks(layers),
        dtype=_DTYPE,
        source="imported",
        device=_PUBLISHED_DEVICE if shape else None,
        attention="unfused",
        framework="aceso",
        shape=shape,
    )
    check_all_measured(Path(f"{prefix}_*"), info.blocks, samples)
    return Profile(info, samples, (*read_p2p(files), *_read_collectives(files, prefix.name.lower())))


def _operator_tables(files: Mapping[str, Path]) -> dict[str, dict[tuple[int, int], Path]]:
    """Each model's files by (tp, micro-batch). algo1 splits matrices in a way that Megatron cannot run."""
    tables: dict[str, dict[tuple[int, int], Path]] = {}
    for name, path in files.items():
        if (match := _OPERATORS.fullmatch(name)) and match["algo"] == "0":
            tables.setdefault(match["model"], {})[int(match["tp"]), int(match["micro_batch"])] = path
    return tables


def _given_layers(prefix: Path, hints: Hints, models: Mapping[str, object]) -> int:
    if hints.model_layers is None:
        several = len(set(models).difference(_PUBLISHED_SIZES)) > 1
        raise InputError(
            f"{prefix}_*: Aceso's files do not state the number of layers, and this size is not a published "
            "one. Give --layers N, or name the model with --model."
            + (f" Ingest one model at a time, as {prefix}_*." if several else "")
        )
    return hints.model_layers


def _read_operators(path: Path) -> dict[str, BlockCost | None]:
    rows: dict[str, dict[str, Row]] = {block.name: {} for block in dense_blocks(1)}
    for row in read_table(path, ("op_name", *COST_COLUMNS)):
        operator = keyword(row.text("op_name"))
        block = _OUTER_BLOCKS.get(operator, "layer" if operator.startswith("enc_") else None)
        if block is None or operator in rows[block]:
            problem = "comes twice" if block else "is no operator of Aceso's GPT"
            raise row.error("op_name", f"{row.cell('op_name')!r} {problem}. Remove the row.")
        rows[block][operator] = row
    if len(rows["layer"]) != _LAYER_OPERATORS or not all(rows.values()):
        raise InputError(
            f"{path} has {sum(map(len, rows.values()))} operators. It needs encoder-embedding, "
            f"{_LAYER_OPERATORS} enc-* rows, final-layernorm and gpt-post-process. Was the file cut short?"
        )
    costs = {block: block_cost(list(operators.values()), _FAILURE_MARK) for block, operators in rows.items()}
    return costs | {"layer": _with_selective(costs["layer"], rows["layer"])}


def _with_selective(layer: BlockCost | None, rows: Mapping[str, Row]) -> BlockCost | None:
    """Selective recompute reruns attention from the scores to the context, and keeps only the context."""
    if layer is None or not rows.keys() >= {*_ATTENTION_SCORES, "enc_attention_context"}:
        return layer
    scores = [rows[name] for name in _ATTENTION_SCORES]
    rerun_us = sum(row.number("forward_compute") for row in (*scores, rows["enc_attention_context"]))
    dropped_mib = sum(row.number("activations") for row in scores)
    return layer._replace(selective_us=round(rerun_us, 6), selective_bytes=to_bytes(dropped_mib))


def _sizes(costs: Mapping[tuple[int, int], Mapping[str, BlockCost | None]]) -> tuple[int, int] | None:
    """Hidden size and sequence length: a GPT layer has 12 hidden² weights, and puts out hidden a token."""
    width = DTYPE_BYTES[_DTYPE]
    for (tp, micro_batch), blocks in sorted(costs.items()):
        if (layer := blocks["layer"]) and layer.weight_bytes and layer.output_bytes:
            hidden = math.sqrt(layer.weight_bytes * tp / width / 12)
            tokens = layer.output_bytes / width / micro_batch / hidden
            if all(abs(size - round(size)) < 0.05 and round(size) for size in (hidden, tokens)):
                return round(hidden), round(tokens)
    return None


def _published_shape(size: str, name: str, measured_hidden: int | None) -> Model | None:
    if size not in _PUBLISHED_SIZES or _PUBLISHED_SIZES[size][1] != measured_hidden:
        return None
    layers, hidden, heads = _PUBLISHED_SIZES[size]
    return Model(
        name,
        layers,
        hidden,
        heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn_hidden=4 * hidden,
        gated_mlp=False,
        vocab=51200,
        tied_embeddings=True,
        position="learned",
        max_positions=_PUBLISHED_SEQ_LEN,
        norm="layernorm",
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        hidden_dropout=True,
        attention_dropout=True,
    )


def _read_collectives(files: Mapping[str, Path], model: str) -> list[LinkSample]:
    samples = []
    for name, path in files.items():
        if match := re.fullmatch(f"prim_{re.escape(model)}{_COLLECTIVE}", name):
            op, ranks = cast(LinkOp, match[1]), int(match[2])
            for row in read_table(path, ("data_size_mb", "time_ms")):
                # Aceso states an all_gather by its shard, and the others by the whole buffer.
                size = to_bytes(row.number("data_size_mb") * (ranks if op == "all_gather" else 1))
                time_ms = row.number("time_ms")
                if size and time_ms and time_ms not in _SKIPPED_OR_FAILED_MS:
                    samples.append(LinkSample(op, ranks, 1, size, round(time_ms * 1e3, 6)))
    return samples


def _source(file: Path) -> Path:
    match = _OPERATORS.fullmatch(file.name)
    return file.with_name(f"{match['model']}_*") if match else file


def _read(pattern: Path, hints: Hints) -> Sequence[Profile]:
    return [_read_model(pattern.with_name(pattern.name.removesuffix("_*")), hints)]


def _is_companion(pattern: Path, file: Path) -> bool:
    name = file.name.lower()
    return name in P2P_FILES or name.startswith("prim_" + pattern.name.lower().removesuffix("*"))


READER = Reader(
    "Aceso",
    lambda file: bool(_OPERATORS.fullmatch(file.name)),
    _read,
    source=_source,
    companion=_is_companion,
)
