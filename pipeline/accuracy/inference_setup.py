"""Turns the setup of a measured inference run into a deployment."""

from dataclasses import replace
from typing import Any

from pipeline.analytic.inference import check_deployment, choose_widths
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import Deployment
from pipeline.spec.inference_run import InferenceSetup
from pipeline.spec.model import Model

_SHAPE = ("layers", "hidden", "ffn_hidden", "gated_mlp", "heads", "vocab")


def deployment_of(setup: InferenceSetup, device: Device, preset: Model | None) -> Deployment:
    """`preset` is the model of the run's name, if there is one. Raises InputError if it cannot be priced."""
    batch, input_len, output_len = _stated(setup, ("batch", "input_len", "output_len"))
    dtype, bytes_per_param = choose_widths(device, setup.dtype, None)
    deployment = Deployment(
        model=_model(setup, preset),
        device=replace(device, devices_per_node=setup.devices_per_node or device.devices_per_node),
        dtype=dtype,
        memory_limit_bytes=device.memory_bytes,
        batch=batch,
        seq_len=input_len,
        generate_len=output_len,
        tp=setup.tp or 1,
        pp=setup.pp or 1,
        bytes_per_param=bytes_per_param,
    )
    check_deployment(deployment)
    return deployment


def _model(setup: InferenceSetup, preset: Model | None) -> Model:
    """The columns give the shape. A preset serves where they are empty, or cannot state experts or MLA."""
    if preset and all(
        getattr(setup, name) in (None, getattr(preset, name)) for name in ("layers", "hidden", "heads")
    ):
        if preset.experts or preset.mla:
            return preset
        empty = {
            name: getattr(preset, name) for name in (*_SHAPE, "kv_heads") if getattr(setup, name) is None
        }
        setup = setup._replace(**empty, head_dim=setup.head_dim or (preset.head_dim if empty else None))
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
