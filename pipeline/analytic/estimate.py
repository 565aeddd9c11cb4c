"""A profile without a cluster: every block of a model, priced from a device's kernel rates."""

from collections.abc import Iterable
from typing import Literal

from pipeline.analytic.block_cost import BlockPricer
from pipeline.analytic.images import image_notes
from pipeline.analytic.links import estimate_links
from pipeline.analytic.operations import block_table
from pipeline.analytic.rates import rates_note
from pipeline.analytic.shardings import check_sharding, default_shardings
from pipeline.analytic.table import Work
from pipeline.spec.checks import check_size
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.model import Model, distinct_blocks
from pipeline.spec.precision import LOW_PRECISIONS
from pipeline.spec.profile import Block, BlockSample, Profile, ProfileInfo, Sharding
from pipeline.spec.recipe import Recipe
from pipeline.spec.units import DTYPE_BYTES
from pipeline.spec.vision import Images

MICRO_BATCHES = (1, 2, 4, 8)
_FUSED_LOSS = "The loss is taken to be fused: launch with Transformer Engine's cross-entropy."
_GRAPHED = "CUDA graphs are assumed: "
_WITHOUT_FLASH = ("volta", "turing")


def choose_dtype(device: Device, dtype: str | None) -> str:
    """The type asked for, if the device can train in it; by default the device's usual one."""
    chosen = device.default_dtype if dtype is None else dtype.strip().lower()
    if chosen not in DTYPE_BYTES:
        raise InputError(f"Training in the dtype {dtype!r} is not modelled. Use {', '.join(DTYPE_BYTES)}.")
    device.peak_flops_per_s(chosen)
    return chosen


def choose_attention(device: Device, dtype: str, attention: str | None) -> Literal["flash", "unfused"]:
    """The kernel asked for; by default flash attention, wherever it runs."""
    if attention is None:
        return "flash" if device.generation not in _WITHOUT_FLASH and dtype != "fp32" else "unfused"
    if attention.strip().lower() not in ("flash", "unfused"):
        raise InputError(f"Unknown --attention {attention!r}. Use flash or unfused.")
    return "flash" if "flash" in attention.lower() else "unfused"


def estimate_profile(
    model: Model,
    device: Device,
    seq_len: int,
    *,
    dtype: str | None = None,
    attention: str | None = None,
    kernels: Kernels | None = None,
    shardings: Iterable[Sharding] | None = None,
    micro_batches: Iterable[int] = MICRO_BATCHES,
    devices_per_node: int | None = None,
    images: Images | None = None,
    efficiency: Efficiency | None = None,
    links: bool = True,
) -> Profile:
    """Blocks without experts are sampled only at ep 1 and etp = tp. `links=False` leaves the links out."""
    check_size("--seq-len", seq_len)
    per_node = device.devices_per_node if devices_per_node is None else devices_per_node
    check_size("--devices-per-node", per_node)
    check_limit("A node", per_node, MAX_DEVICES, "devices")
    batches = list(dict.fromkeys(micro_batches))
    for batch in batches:
        check_size("--micro-batch", batch)
    dtype = choose_dtype(device, dtype)
    kernels = kernels or Kernels(choose_attention(device, dtype, attention))
    chosen = (
        default_shardings(model, seq_len, per_node, kernels=kernels) if shardings is None else list(shardings)
    )
    for sharding in chosen:
        check_sharding(model, sharding, seq_len, kernels)
    images = images if images and images.count and model.vision else None
    efficiency = efficiency or Efficiency()
    blocks = model.blocks(images)
    work = Work(1, seq_len, Sharding(), DTYPE_BYTES[dtype], kernels, images)
    samples = _samples(
        model,
        blocks,
        chosen,
        batches,
        work,
        BlockPricer(device, dtype, kernels, efficiency, per_node, bool(model.experts)),
    )
    info = ProfileInfo(
        name=f"{model.name}-{device.name}-s{seq_len}"
        + f"-{kernels.precision}" * (kernels.precision != "bf16"),
        model=model.name,
        blocks=blocks,
        dtype=dtype,
        source="estimated",
        device=device.name,
        attention=kernels.attention,
        precision=None if kernels.precision == "bf16" else kernels.precision,
        device_memory_bytes=device.usable_memory_bytes,
        devices_per_node=per_node,
        cluster=device.cluster,
        notes=_notes(model, device, work, dtype),
        shape=model,
    )
    return Profile(info, samples, estimate_links(device, per_node, efficiency) if links else ())


def _samples(
    model: Model,
    blocks: Iterable[Block],
    shardings: list[Sharding],
    batches: list[int],
    work: Work,
    pricer: BlockPricer,
) -> tuple[BlockSample, ...]:
    dense = [sharding.dense for sharding in shardings]
    samples = []
    for block in distinct_blocks(blocks):
        for sharding in dict.fromkeys(shardings if model.has_experts(block) else dense):
            for batch in batches:
                table = block_table(model, block, work._replace(batch=batch, sharding=sharding))
                cost = pricer.block_cost(table, block.frozen)
                samples.append(BlockSample(block.name, sharding, batch, work.tokens, cost))
    return tuple(samples)


def _notes(model: Model, device: Device, work: Work, dtype: str) -> tuple[str, ...]:
    low = LOW_PRECISIONS.get(work.kernels.precision)
    notes = [
        f"These figures are estimates for {device.name} ({work.kernels.precision if low else dtype}, "
        f"{work.kernels.attention} attention), not measurements. `stagewise profile` measures them.",
        # Whoever gave the device its own rates says where they came from.
        *([] if device.measured_rates else [rates_note(device)]),
    ]
    if device.inter_node_assumed:
        notes.append(
            f"The inter-node link is assumed: {device.inter_node_bytes_per_s * 8 / 1e9:g} Gbit/s a device. "
            "Give yours in a device file, or ingest nccl-tests output."
        )
    unused = [key for other, key in PEAK_KEYS.items() if other not in (dtype, low and low.peak)] + [
        "host_gb_per_s"
    ]
    if doubtful := [key for key in device.doubtful if key not in unused]:
        notes.append(f"Doubtful for {device.name}: {', '.join(doubtful)}. {device.note}".strip())
    if work.kernels.attention == "flash" and (device.generation in _WITHOUT_FLASH or dtype == "fp32"):
        notes.append(f"FlashAttention does not run in {dtype} on {device.name}; a kernel like it is assumed.")
    if work.kernels.fused_cross_entropy:
        notes.append(_FUSED_LOSS)
    if graphed := work.kernels.graphed:
        notes.append(f"{_GRAPHED}{'full' if 'full' in graphed else 'partial:' + '+'.join(graphed)}.")
    if model.indexer:
        notes.append(
            "Sparse attention is taken to run in a fused kernel, as with Megatron's --dsa-kernel-backend "
            "cudnn. Without one it is slower than full attention, and needs far more memory."
        )
    if model.position == "learned" and work.tokens > model.max_positions > 0:
        notes.append(
            f"{model.name} has {model.max_positions:,} learned positions; to train on {work.tokens:,} tokens "
            "its table must grow, which is not counted."
        )
    return (*model.warnings, *notes, *image_notes(model.vision, work.images, work.tokens))


def noted_kernels(info: ProfileInfo) -> Recipe:
    """The choices that a stored estimate records only in its notes. An export must turn them on."""
    graphs = [note.removeprefix(_GRAPHED).rstrip(".") for note in info.notes if note.startswith(_GRAPHED)]
    fused = _FUSED_LOSS in info.notes or None
    return Recipe(
        fused_cross_entropy=fused,
        cross_entropy_fusion_impl="te" if fused else None,
        cuda_graphs=next(iter(graphs), None),
    )
