"""Turns the setup of a measured inference run into a deployment."""

from dataclasses import replace
from typing import Any

from pipeline.accuracy.inference_engines import engine_key
from pipeline.analytic.inference import check_deployment
from pipeline.analytic.inference_weights import Widths, choose_formats
from pipeline.frameworks.megatron import Megatron
from pipeline.planning.constants import shipped_constants
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import Deployment
from pipeline.spec.inference_run import InferenceSetup
from pipeline.spec.model import Model
from pipeline.spec.quantization import Quantization
from pipeline.spec.serving import Service

_SHAPE = ("layers", "hidden", "ffn_hidden", "gated_mlp", "heads", "vocab")


def deployment_of(
    setup: InferenceSetup, device: Device, preset: Model | None, checkpoint: Quantization | None = None
) -> Deployment:
    """`preset` and `checkpoint` are those of the run's model name. InputError if it cannot be priced."""
    input_len, output_len = _stated(setup, ("input_len", "output_len"))
    if setup.shape:
        model, checkpoint = setup.shape, setup.checkpoint
    else:
        model = _model(setup, preset)
    given = Widths(setup.dtype, weight_dtype=setup.weight_dtype, kv_dtype=setup.kv_dtype)
    device = replace(device, devices_per_node=setup.devices_per_node or device.devices_per_node)
    deployment = Deployment(
        model=model,
        device=device,
        memory_limit_bytes=default_memory_limit(device),
        batch=1 if setup.is_continuous else _stated(setup, ("batch",))[0],
        seq_len=input_len,
        generate_len=output_len,
        **_layout(setup, model),
        **choose_formats(device, model, checkpoint, given, engine_key(setup.engine)),
    )
    check_deployment(deployment)
    return deployment


def default_memory_limit(device: Device) -> int:
    """What is left once the CUDA context and the communication library have theirs, as in training."""
    runtime = shipped_constants().runtime(device, Megatron, "estimated")
    return runtime.allocatable_bytes(device.usable_memory_bytes)


def service_of(deployment: Deployment, concurrency: int | None, engine: str | None) -> Service:
    return Service(deployment, concurrency, mixes_prefill=not engine_key(engine).startswith("sglang"))


def _layout(setup: InferenceSetup, model: Model) -> dict[str, Any]:
    """Devices that tp, pp and a stated attention dp do not account for are further replicas."""
    tp, pp, ep = setup.tp or 1, setup.pp or 1, setup.ep or 1
    attention_dp = setup.attention_dp or max(1, ep // tp)
    replicas, rest = divmod(setup.devices or tp * pp * attention_dp, tp * pp * attention_dp)
    if rest:
        raise InputError(
            f"{setup.devices} devices are no multiple of tp {tp} x pp {pp} x attention dp {attention_dp}."
        )
    if not model.experts:
        # Without experts, the attention ranks share nothing.
        return {"tp": tp, "pp": pp, "dp": replicas * attention_dp}
    return {"tp": tp, "pp": pp, "dp": replicas, "ep": ep, "attention_dp": attention_dp}


def _model(setup: InferenceSetup, preset: Model | None) -> Model:
    """The columns give the shape. A preset serves where they are empty, or cannot state experts or MLA."""
    if preset and all(
        getattr(setup, name) in (None, getattr(preset, name)) for name in ("layers", "hidden", "heads")
    ):
        if preset.experts or preset.mla or preset.mixers or setup.is_continuous:
            return preset
        empty = {
            name: getattr(preset, name) for name in (*_SHAPE, "kv_heads") if getattr(setup, name) is None
        }
        setup = setup._replace(**empty, head_dim=setup.head_dim or (preset.head_dim if empty else None))
    elif setup.is_continuous and setup.layers is None:
        raise InputError(
            f"The model {setup.model!r} is no preset, and no folder beside the file has its config."
        )
    layers, hidden, ffn_hidden, gated_mlp, heads, vocab = _stated(setup, _SHAPE)
    if setup.head_dim is None and hidden % heads:
        raise InputError(f"{heads} heads do not divide the width {hidden}. Add a column head_dim.")
    head_dim, kv_heads = setup.head_dim or hidden // heads, setup.kv_heads or heads
    name = setup.model or "the model"
    return Model(
        name, layers, hidden, heads, kv_heads, head_dim, ffn_hidden, gated_mlp, vocab, tied_embeddings=False
    )


def _stated(setup: InferenceSetup, columns: tuple[str, ...]) -> list[Any]:
    if empty := [column for column in columns if getattr(setup, column) is None]:
        raise InputError(f"The row does not state {', '.join(empty)}.")
    return [getattr(setup, column) for column in columns]
