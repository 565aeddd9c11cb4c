"""Cuts one block out of a Megatron GPT model of one layer, in the core style or the legacy one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pipeline.profiler.worker.adapter import Workload, tensor_bytes
from pipeline.profiler.worker.plan import BlockShape, Point


class Batch(NamedTuple):
    """One micro-batch as this rank sees it."""

    tokens: Any
    labels: Any
    mask: Any
    positions: Any


def random_batch(vocab: int, point: Point, device: Any, with_mask: bool) -> Batch:
    length, same_on_all_ranks = point.seq_len // point.cp, torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(vocab, (2, point.micro_batch, length), generator=same_on_all_ranks).to(
        device
    )
    mask = torch.ones((1, 1, length, length), dtype=torch.bool, device=device).triu(1) if with_mask else None
    return Batch(tokens, labels, mask, torch.arange(length, device=device).expand_as(tokens))


def _first_part(model: Any, *paths: str) -> Any:
    for path in paths:
        part = model
        for name in path.split("."):
            part = getattr(part, name, None)
        if part is not None:
            return part
    return None


def _accumulate_in_main_grad(module: Any, dtype: Any) -> None:
    """Do as Megatron's data-parallel wrapper does. Its fused kernels write to `main_grad` directly."""

    def accumulate(parameter: Any) -> None:
        if not parameter.grad_added_to_main_grad:
            parameter.main_grad.add_(parameter.grad)
        parameter.grad = None

    for parameter in module.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=dtype)
        parameter.grad_added_to_main_grad = False
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(accumulate)


def _route_evenly(router: Any, top_k: int) -> None:
    """Deal the tokens to the experts in turn. Megatron's own switch is even only on average, and is newer."""
    gating = router.gating

    def even_gating(hidden: Any) -> Any:
        logits = gating(hidden)
        count = logits.shape[-1]
        slots = torch.arange(logits.numel() // count * top_k, device=logits.device).view(
            *logits.shape[:-1], top_k
        )
        return logits - logits.detach() + torch.zeros_like(logits).scatter_(-1, slots % count, 4.0)

    router.gating = even_gating


def _without_extras(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _layer_workload(model: Any, shape: BlockShape, point: Point, batch: Batch) -> Workload:
    rotary = _first_part(model, "rotary_pos_emb", "language_model.rotary_pos_emb")
    rotation = _without_extras(rotary(point.seq_len)) if rotary else None
    layer = _first_part(model, "decoder.layers", "language_model.encoder.layers")[0]
    shared = {"attention_mask": batch.mask, "rotary_pos_emb": rotation}
    module = layer

    def forward(hidden: Any) -> Any:
        return _without_extras(layer(hidden, **shared))

    if shape.kind == "mtp":
        module, embedding, head = model.mtp, model.embedding, _head_workload(model, batch)
        layer = _first_part(module.layers[0], "transformer_layer", "mtp_model_layer")

        def forward(hidden: Any) -> Any:
            further = module.layers[0](
                input_ids=batch.tokens,
                position_ids=batch.positions,
                hidden_states=hidden,
                embedding=embedding,
                **shared,
            )
            return hidden + head.forward(_without_extras(further)).mean().to(hidden.dtype)

    if shape.experts and _first_part(layer, "mlp.router.gating"):
        _route_evenly(layer.mlp.router, shape.experts["top_k"])
    attention = _first_part(layer, "self_attention.core_attention_flash", "self_attention.core_attention")
    held_bytes = tensor_bytes(rotation)
    return Workload(module, forward, None, attention, _first_part(layer, "mlp.experts"), lambda: held_bytes)


def _head_workload(model: Any, batch: Batch) -> Workload:
    from megatron.core import tensor_parallel

    head = _first_part(model, "output_layer", "language_model.output_layer")
    core_loss = getattr(model, "compute_language_model_loss", None)

    def forward(hidden: Any) -> Any:
        logits = _without_extras(head(hidden))
        if core_loss:
            return core_loss(batch.labels, logits)
        return tensor_parallel.vocab_parallel_cross_entropy(logits.float(), batch.labels.t().contiguous())

    return Workload(head, forward, None)


def cut_block(model: Any, shape: BlockShape, point: Point, batch: Batch, gradient_dtype: Any) -> Workload:
    """`model` has an embedding if the block needs one, and an untied head likewise."""
    from megatron.core import parallel_state

    if shape.kind == "embedding":
        embedding = _first_part(model, "embedding", "language_model.embedding")
        workload = Workload(embedding, lambda _: embedding(batch.tokens, batch.positions), None)
    elif shape.kind == "final_norm":
        norm = _first_part(
            model, "decoder.final_layernorm", "language_model.encoder.final_norm", "final_layernorm"
        )
        workload = Workload(norm, norm, None)
    elif shape.kind == "head":
        workload = _head_workload(model, batch)
    else:
        workload = _layer_workload(model, shape, point, batch)
    _accumulate_in_main_grad(model if shape.kind == "mtp" else workload.module, gradient_dtype)
    scratch = parallel_state.get_global_memory_buffer().buffer
    scratch.clear()
    own_held_bytes = workload.held_bytes
    tokens = point.seq_len // point.cp // (point.tp if point.sp else 1)
    return workload._replace(
        input_shape=None if shape.kind == "embedding" else (tokens, point.micro_batch, shape.hidden),
        held_bytes=lambda: own_held_bytes() + tensor_bytes(batch.mask, *scratch.values()),
    )


def megatron_adam(parameters: list[Any]) -> Any:
    """Transformer Engine's, Apex's or torch's, as Megatron chose. None in cores that do not say."""
    try:
        from megatron.core.optimizer import Adam
    except ImportError:
        return None
    return Adam(parameters)
