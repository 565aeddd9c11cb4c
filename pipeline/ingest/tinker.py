"""A profile folder of Tinker, the planner in Huawei's MindStudio."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from statistics import median

from pydantic import BaseModel, ConfigDict

from pipeline.ingest.block_rows import COST_COLUMNS, P2P_FILES, block_cost, dense_blocks, read_p2p
from pipeline.ingest.document import Count, validated
from pipeline.ingest.native import check_all_measured
from pipeline.ingest.reader import Hints, Reader, files_in
from pipeline.ingest.table import Row, find_header, read_table
from pipeline.ingest.text import read_head, read_json
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.profile import BlockSample, Profile, ProfileInfo, Sharding

_DATA = "profiled_data.csv"
_MODEL_INFO = re.compile(r"model_info.*\.json")
_TASK = re.compile(r"version_.*\.json")
_FAILURE_MARK = 1e9
_UNKNOWN_LAYERS = 1
_BEIJING = timezone(timedelta(hours=8))
_BLOCKS = {
    "embedding": "embedding",
    "transformer_block": "layer",
    "final_norm": "final_norm",
    "post_process": "head",
}
# A model's name may hold digits and underscores, so the pattern is tied to the end.
_CONFIG = re.compile(
    r"(?P<model>.+)_tp(?P<tp>[1-9]\d{0,6})_sp(?P<sp>[01])_ep(?P<ep>\d{1,7}|none)"
    r"_mbs(?P<micro_batch>[1-9]\d{0,6})_algo0",
    re.IGNORECASE,
)
_ASSUMED_BANDWIDTH = (
    "The bandwidth in Tinker's p2p file is not measured: Tinker always writes the same constants, so it "
    "counts as assumed. A cluster's measured links (nccl-tests or hccl_test, --cluster) replace it."
)
_MIXED_WEIGHTS = (
    "Samples at one value of ep cannot tell expert weights from the others, so all are sharded as dense "
    "weights and optimizer memory may be too low. Profile a second ep."
)


class _ModelInfo(BaseModel):
    seq_length: Count
    num_layers: Count | None = None
    fp16: bool | None = None
    bf16: bool | None = None


class _Task(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, protected_namespaces=())

    version: str | None = None
    version_profiler: str | None = None
    task_time: str | None = None
    model_name: str | None = None
    model_size: str | None = None


def read_tinker(folder: Path, hints: Hints) -> Profile:
    files = files_in(folder)
    data = files.get(_DATA) or _only([file for file in files.values() if _recognises(file)], folder)
    stated = _read_model_info(folder, files, hints.seq_len)
    model, samples = _read_samples(data, stated.seq_length)
    has_experts = any(sample.sharding.ep > 1 for sample in samples) or bool(
        hints.shape and hints.shape.experts
    )
    blocks = dense_blocks(_layers(folder, stated, hints), "moe_layer" if has_experts else "layer")
    links = read_p2p(files)
    notes = [_ASSUMED_BANDWIDTH] if any(link.assumed for link in links) else []
    if has_experts:
        expert_bytes = _expert_bytes(samples)
        samples = [_as_moe(sample, expert_bytes) for sample in samples]
        notes += [_MIXED_WEIGHTS] if expert_bytes is None else []
    check_all_measured(data, blocks, samples)
    task = _read_task(files)
    # Before it wrote version_profiler, Tinker kept its own version in `version`.
    profiler = task.version_profiler or task.version
    info = ProfileInfo(
        name=folder.resolve().name,
        model=f"{task.model_name}-{task.model_size}" if task.model_name and task.model_size else model,
        blocks=blocks,
        dtype="bf16" if stated.bf16 else "fp16" if stated.fp16 else "fp32",
        source="imported",
        framework="mindspeed",
        framework_version=task.version if task.version_profiler else None,
        library_versions={"tinker": profiler.removeprefix("TinkerProfiler-")} if profiler else {},
        measured_at=_in_utc(task.task_time, hints) if task.task_time else None,
        notes=tuple(notes),
    )
    return Profile(info, tuple(samples), tuple(links))


def _only(tables: Sequence[Path], folder: Path) -> Path:
    if len(tables) != 1:
        raise InputError(f"{folder} has no {_DATA}. Give Tinker's table of measurements that name.")
    return tables[0]


def _read_model_info(folder: Path, files: Mapping[str, Path], seq_len: int | None) -> _ModelInfo:
    paths = [path for name, path in files.items() if _MODEL_INFO.fullmatch(name)]
    if not paths:
        raise InputError(
            f"{folder} has no model_info_seq<LENGTH>.json, with the sequence length, dtype and layers. "
            f"Copy it from where Tinker wrote {_DATA}."
        )
    infos = [validated(_ModelInfo, read_json(path), path) for path in paths]
    chosen = [info for info in infos if len(infos) == 1 or info.seq_length == seq_len]
    if len(chosen) != 1:
        raise InputError(
            f"{folder} has {', '.join(path.name for path in paths)}, and {_DATA} does not say which it "
            "belongs to. Choose with --seq-len."
        )
    return chosen[0]


def _layers(folder: Path, stated: _ModelInfo, hints: Hints) -> int:
    layers = hints.model_layers if stated.num_layers in (None, _UNKNOWN_LAYERS) else stated.num_layers
    if layers is None:
        raise InputError(
            f"{folder}: Tinker did not record the number of layers (num_layers 1 means unknown). "
            "Give it with --layers N, or name the model with --model."
        )
    check_limit(str(folder), layers, MAX_BLOCKS, "layers")
    return layers


def _read_task(files: Mapping[str, Path]) -> _Task:
    paths = [path for name, path in files.items() if _TASK.fullmatch(name)]
    return validated(_Task, read_json(paths[-1]), paths[-1]) if paths else _Task()


def _in_utc(task_time: str, hints: Hints) -> str | None:
    try:
        moment = datetime.fromisoformat(task_time)
        return moment.replace(tzinfo=moment.tzinfo or _BEIJING).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        hints.notify(f"Tinker's task_time {task_time!r} is no ISO 8601 time, so the profile has no date.")
        return None


def _read_samples(path: Path, seq_len: int) -> tuple[str, list[BlockSample]]:
    model, samples = "", []
    for row in read_table(path, ("config", "block_name", *COST_COLUMNS)):
        config = _config(row)
        model = model or config["model"]
        if config["model"].casefold() != model.casefold():
            raise row.error(
                "config", f"rows of {config['model']} follow rows of {model}. Keep one model a folder."
            )
        tp, ep = int(config["tp"]), int(config["ep"]) if config["ep"].isdigit() else 1
        sharding = Sharding(tp=tp, sp=config["sp"] == "1", ep=max(ep, 1), etp=tp)
        block = _BLOCKS[row.choice("block_name", _BLOCKS)]
        cost = block_cost([row], _FAILURE_MARK)
        samples.append(BlockSample(block, sharding, int(config["micro_batch"]), seq_len, cost))
    return model, samples


def _config(row: Row) -> re.Match[str]:
    match = _CONFIG.fullmatch(row.text("config"))
    if not match:
        raise row.error("config", f"{row.cell('config')!r} is not <model>_tp<T>_sp<0|1>_ep<E>_mbs<M>_algo0.")
    return match


def _expert_bytes(samples: Sequence[BlockSample]) -> float | None:
    """A layer's expert weights over all devices, from weights = (dense + experts / ep) / tp."""
    unsharded = {
        (sample.sharding.tp, sample.sharding.ep): sample.cost.weight_bytes * sample.sharding.tp
        for sample in samples
        if sample.block == "layer" and sample.cost
    }
    slopes = [
        (tp == other_tp, (weights - other_weights) / (1 / ep - 1 / other_ep))
        for (tp, ep), weights in unsharded.items()
        for (other_tp, other_ep), other_weights in unsharded.items()
        if ep < other_ep
    ]
    # Norms and routers do not shrink with tp, so pairs at one tp are the exact ones.
    exact = [slope for same_tp, slope in slopes if same_tp]
    return max(0.0, median(exact or [slope for _, slope in slopes])) if slopes else None


def _as_moe(sample: BlockSample, expert_bytes: float | None) -> BlockSample:
    if sample.block != "layer":
        return sample
    cost = sample.cost
    if cost and expert_bytes is not None:
        share = round(expert_bytes / (sample.sharding.etp * sample.sharding.ep))
        cost = cost._replace(expert_weight_bytes=min(share, cost.weight_bytes))
    return sample._replace(block="moe_layer", cost=cost)


def _recognises(file: Path) -> bool:
    if file.name.lower() == _DATA:
        return True
    wanted = {"config", "block_name"}
    header = find_header(read_head(file), wanted) if file.suffix.lower() == ".csv" else None
    return header is not None and wanted <= set(header.columns)


def _is_companion(_: Path, file: Path) -> bool:
    name = file.name.lower()
    return name in P2P_FILES or bool(_MODEL_INFO.fullmatch(name) or _TASK.fullmatch(name))


READER = Reader(
    "Tinker",
    _recognises,
    lambda folder, hints: [read_tinker(folder, hints)],
    source=lambda file: file.parent,
    companion=_is_companion,
)
