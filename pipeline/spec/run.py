"""A training run that really happened: what was launched, and what came of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from pipeline.spec.model import Model
    from pipeline.spec.steps import StepLog

RunStatus = Literal["ok", "oom", "failed", "unfinished"]
MemoryKind = Literal["allocated", "reserved", "nvidia-smi"]


class Widths(NamedTuple):
    """A model's shape as a runs file gives it, one field a column. None means not stated."""

    layers: int | None = None
    hidden: int | None = None
    ffn_hidden: int | None = None
    gated_mlp: bool | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    vocab: int | None = None
    tied_embeddings: bool | None = None
    experts: int | None = None
    top_k: int | None = None
    expert_ffn_hidden: int | None = None
    shared_expert_ffn_hidden: int | None = None
    dense_layers: int | None = None
    q_lora_rank: int | None = None
    kv_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None
    qk_rope_head_dim: int | None = None
    v_head_dim: int | None = None
    mtp_layers: int | None = None
    sliding_window: int | None = None
    """On every second layer, from the first."""
    layer_pattern: str | None = None
    """A hybrid's layers, one letter each: M Mamba, E experts, * attention, - MLP."""
    mamba_heads: int | None = None
    mamba_head_dim: int | None = None
    mamba_state: int | None = None
    mamba_groups: int | None = None
    moe_latent: int | None = None


def widths_of(model: Model) -> Widths:
    widths = Widths(*(getattr(model, name) for name in Widths._fields[: Widths._fields.index("experts")]))
    if experts := model.experts:
        widths = widths._replace(
            experts=experts.count,
            top_k=experts.top_k,
            expert_ffn_hidden=experts.ffn_hidden,
            shared_expert_ffn_hidden=experts.shared_ffn_hidden,
            dense_layers=len(experts.dense_layers),
        )
    return widths._replace(**asdict(model.mla)) if model.mla else widths


class RunSetup(NamedTuple):
    """What was launched, and on what: all that a prediction may read. None means not stated."""

    framework: str | None = None
    framework_version: str | None = None
    device: str | None = None
    devices: int | None = None
    devices_per_node: int | None = None
    inter_node_gbit_per_node: float | None = None
    allreduce_gb_per_s: float | None = None
    """The bus bandwidth that a benchmark of the network gave for an all-reduce over this many devices."""
    widths: Widths = Widths()
    shape: Model | None = None
    """The whole architecture, where a log or `--model` gives it. It outranks `widths`."""
    seq_len: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    tp: int | None = None
    sp: bool | None = None
    cp: int | None = None
    ep: int | None = None
    etp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    schedule: str | None = None
    dp: int | None = None
    zero: int | None = None
    layers_per_stage: tuple[int, ...] | None = None
    """Decoder layers per rank, or with vpp per chunk."""
    recompute: str | None = None
    """As `--recompute` spells it: none, selective, full, K or K,K,K."""
    flash_attention: bool | None = None
    dtype: str | None = None
    fused_cross_entropy: bool | None = None
    cross_entropy_fusion_impl: str | None = None
    """As Megatron names it: te, or native."""
    cp_type: str | None = None
    overlap: bool | None = None
    tp_overlap: bool | None = None
    ep_overlap: bool | None = None
    dispatcher: str | None = None
    recompute_modules: str | None = None
    """As `Layout` spells them, or torchtitan's `per-op`."""
    offload: str | None = None
    precision: str | None = None
    precision_detail: str | None = None
    """The variant of a recipe, as torchao-rowwise."""
    grad_dtype: str | None = None
    optimizer: str | None = None
    cuda_graphs: str | None = None
    fp8_param_gather: bool | None = None
    fp8_attention: bool | None = None
    grouped_gemm: bool | None = None
    moe_routing: str | None = None
    """forced-balance, token-drop or natural."""
    nvlink_domain: int | None = None
    compile: bool | None = None
    task: str | None = None
    """pretrain, sft or lora."""
    lora_rank: int | None = None
    lora_targets: str | None = None
    dp_shard: int | None = None
    qlora: bool | None = None
    packed_mean_len: int | None = None


class Measurement(NamedTuple):
    """What came of a run. No prediction may read it."""

    status: RunStatus | None = None
    step_time_s: float | None = None
    peak_memory_bytes: int | None = None
    memory_kind: MemoryKind | None = None
    steps: int | None = None
    """How many timings of a log the step time is the median of."""
    step_spread_s: float | None = None
    """Their median distance from that median."""
    reserved_memory_bytes: int | None = None
    """A log gives the allocator's reserved peak beside the allocated one."""
    mean_step_time_s: float | None = None
    p95_step_time_s: float | None = None
    """Of a log's steady timings: those without warm-up, checkpoints and evaluation."""
    step_tokens: float | None = None
    """The tokens of a step, where a log counts them: one device's for torchtitan, all for Trainer."""


@dataclass(frozen=True)
class MeasuredRun:
    setup: RunSetup
    measured: Measurement
    name: str | None = None
    model: str | None = None
    source: str | None = None
    sweep: str | None = None
    """Runs of one sweep train the same model on the same devices, so they can be ranked."""
    note: str | None = None
    cluster: str | None = None
    origin: str | None = None
    """The file, and for a table the line, that it was read from."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """A log's whole argument dump, as printed."""
    tags: Mapping[str, str] = field(default_factory=dict)
    parameters: int | None = None
    """The model's, where the file states the count or the whole shape."""
    log: StepLog | None = None
    """Every timing, as read from a log. A stored run comes without it; see `store.run_steps`."""


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    run: MeasuredRun
    search_id: str | None = None
    rank: int | None = None
    """With `search_id`, the candidate that this run carried out."""
    profile_id: str | None = None
    """The profile that describes this run: the one named at ingest, else its search's."""
