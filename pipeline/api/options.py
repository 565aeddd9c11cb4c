"""The keywords that the API's functions take: each command's options, with underscores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, get_type_hints

from pipeline.spec.errors import InputError, did_you_mean

File = str | Path
Sizes = int | str | Sequence[int]
"""One value, several, or text such as '2,4'."""
Pairs = Mapping[str, str]


class _Home(TypedDict, total=False):
    home: File


class _Images(TypedDict, total=False):
    images: int
    image_size: str
    image_min_pixels: int
    image_max_pixels: int
    train_vision: bool


class _Axes(TypedDict, total=False):
    tp: Sizes
    sp: bool
    cp: Sizes
    ep: Sizes
    etp: Sizes
    micro_batch: Sizes


class _Kernels(TypedDict, total=False):
    dtype: str
    attention: str
    fused_cross_entropy: bool
    precision: str
    grad_dtype: str
    optimizer: str
    cuda_graphs: str
    compile: bool
    packed_mean_len: int | str


class _Job(_Home, _Axes, total=False):
    job: File
    script: File
    variables: Pairs
    nodes: Sizes
    devices_per_node: int
    global_batch: int
    seq_len: int | str
    memory_limit: str
    target: str
    pp: Sizes
    vpp: Sizes
    schedule: str | Sequence[str]
    dp: Sizes
    dp_shard: Sizes
    zero: Sizes
    recompute: Sizes
    overlap: bool
    ep_overlap: bool
    dispatcher: str
    recompute_modules: str
    offload: str
    imbalance: float | str
    extrapolate: bool
    calibration: str


class _ProfiledJob(_Job, _Kernels, _Images, total=False):
    lora_rank: int
    lora_targets: str | Sequence[str]
    qlora: bool
    profile: str
    model: File
    vocab_size: int
    device: File
    cluster: str


class PlanOptions(_ProfiledJob, total=False):
    alternatives: int | str
    keep: int | str
    tokens: float | str
    price: float | str | Sequence[float]
    goodput: float | str
    deadline: float | str
    name: str
    tags: Pairs
    track: int | str


class SimulateOptions(_ProfiledJob, total=False):
    layers_per_stage: Sizes


class CompareOptions(_Job, total=False):
    layers_per_stage: Sizes
    candidate: str
    kind: str
    fail_above: str


class ShowOptions(_Home, total=False):
    pass


class ExportOptions(_Home, total=False):
    script: File
    output: File
    force: bool
    variables: Pairs
    target: str
    with_model: bool


class EstimateOptions(_Home, _Axes, _Kernels, _Images, total=False):
    model: File
    device: File
    seq_len: Sizes
    devices_per_node: int
    name: str
    cluster: str
    tags: Pairs
    output: File


class IngestFilesOptions(_Home, total=False):
    name: str
    model: File
    device: File
    cluster: str
    framework: str
    framework_version: str
    tags: Pairs
    layers: int
    seq_len: int
    devices_per_node: int
    collective: str
    ranks: int
    nodes: int
    candidate: str
    profile: str
    script: File
    variables: Pairs
    global_batch: int
    micro_batch: int
    tp: int
    sp: bool
    cp: int
    ep: int
    pp: int
    vpp: int
    dp: int
    zero: int
    recompute: str
    dtype: str
    precision: str
    track: str


class QueryOptions(_Home, total=False):
    named: str
    parameters: Mapping[str, str | int | float]


class FlopsOptions(_Home, _Images, total=False):
    model: File
    seq_len: Sizes
    global_batch: int
    mtp: bool
    step_time: float
    devices: int
    device: File
    dtype: str
    recompute: str


class InferOptions(_Home, total=False):
    model: File
    device: File
    mode: str
    engine: str
    batch: int
    seq_len: int
    generate_len: int
    tp: int
    pp: int
    dp: int
    sp: int
    zero: int
    kv_cache: bool
    dtype: str
    bytes_per_param: float
    norm_bytes: float
    kv_bytes: float
    flops_efficiency: float
    memory_efficiency: float
    intra_node_efficiency: float
    inter_node_efficiency: float
    calibration: str
    devices_per_node: int
    memory_limit: str
    price: float
    devices: int
    max_ttft_ms: float
    max_tpot_ms: float
    max_total_ms: float
    rank_by: str
    top: int
    concurrency: int | str
    ep: int
    attention_dp: int
    weight_dtype: str
    kv_dtype: str
    max_batched_tokens: int
    tags: Pairs
    track: int | str


class ValidateOptions(_Home, total=False):
    profile: str
    calibration: str
    model: File
    device: File
    devices_per_node: int
    cluster: str
    source: str
    tags: Pairs
    memory_limit: str
    inference: bool


_PATHS = ("home", "job", "script", "output")


def read_options(given: Mapping[str, Any], known: type, required: Sequence[str] = ()) -> dict[str, Any]:
    """The keywords, checked and in the form that a command line gives them. None is as good as absent."""
    hints = get_type_hints(known)
    for name in given:
        if name not in hints:
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, hints)}")
    for name in required:
        if given.get(name) is None:
            raise InputError(f"The option {name} is required.")
    return {name: _read(name, value, hints[name]) for name, value in given.items() if value is not None}


def _read(name: str, value: object, hint: Any) -> object:
    from pydantic import TypeAdapter, ValidationError

    try:
        checked = TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        raise InputError(f"The option {name} is {value!r}. {error.errors()[0]['msg']}.") from None
    if name in _PATHS:
        return Path(checked)
    if hint == Sizes and not isinstance(checked, int | str):
        return ",".join(map(str, checked))
    return str(checked) if hint in (File, Sizes) else checked
