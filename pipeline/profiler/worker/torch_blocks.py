"""Each kind of block as plain torch modules, sharded for one point."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_flatten

from pipeline.profiler.worker.adapter import Workload, tensor_bytes
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.links import own_group
from pipeline.profiler.worker.mixed_layers import Part, cut_mixer, hyper_connection, one_layer_model
from pipeline.profiler.worker.plain_layers import PlainLayer, plain_norm
from pipeline.profiler.worker.plan import BlockShape, Plan, Point
from pipeline.profiler.worker.torch_sharding import (
    EvenExperts,
    Sharded,
    TensorGroup,
    sharded_lookup,
    sharded_loss,
)
from pipeline.profiler.worker.transformers_layers import (
    transformers_attention,
    transformers_layer,
    transformers_mlp,
    transformers_norm,
    transformers_version,
    with_core,
)


def strided_group(size: int, stride: int) -> Any:
    """This rank's group of `size` ranks that lie `stride` apart."""
    span, ranks = size * stride, torch.distributed.get_world_size()
    firsts = [block + offset for block in range(0, ranks, span) for offset in range(stride)]
    return (
        own_group(tuple(tuple(range(first, first + span, stride)) for first in firsts))[0]
        if size > 1
        else None
    )


def _without_fake_tensors(traced: bool) -> Any:
    """Some modules cast their own weights as they are built, which fake tensors do not allow."""
    if not traced:
        return contextlib.nullcontext()
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


class TorchBlock:
    """Each method named after a `BlockShape.kind` builds that kind."""

    def __init__(self, plan: Plan, hardware: Hardware, shape: BlockShape, point: Point) -> None:
        self.plan, self.hardware, self.shape, self.point = plan, hardware, shape, point
        self.tensor = TensorGroup(
            strided_group(point.tp, 1), point.tp, torch.distributed.get_rank() % point.tp, point.sp
        )
        self.batch, self.tokens = point.micro_batch, point.seq_len
        if shape.images:
            self.batch, self.tokens = point.micro_batch * shape.images, shape.patches
            if point.sp:
                self.tokens = self.tensor.share(self.tokens) * point.tp
        self.hidden_shape = (self.batch, self.tensor.local_tokens(self.tokens), shape.hidden)
        self.flash = plan.attention != "unfused"

    def build(self) -> Workload:
        workload: Workload = getattr(self, self.shape.kind)()
        return workload

    def _made(self, make: Callable[[], Any]) -> Any:
        """Lay the module out without memory, then give it random weights of the right type on the device."""
        with torch.device("meta"), _without_fake_tensors(self.plan.trace):
            module = make()
        for part in module.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                setattr(part, name, torch.nn.Parameter(self._random(*parameter.shape).mul_(0.02)))
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(
                    part, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.hardware.device)
                )
        return module

    def _random(self, *sizes: int) -> Any:
        return torch.randn(sizes, dtype=self.hardware.dtype, device=self.hardware.device)

    def _ids(self) -> Any:
        same_on_all_ranks = torch.Generator().manual_seed(0)
        ids = torch.randint(self.shape.vocab, (self.batch, self.tokens), generator=same_on_all_ranks)
        return ids.to(self.hardware.device)

    def _norm(self, width: int) -> Any:
        return (transformers_norm if transformers_version() else plain_norm)(self.shape.norm, width)

    def embedding(self) -> Workload:
        shape, ids = self.shape, self._ids()
        rows = [
            self.tensor.share(shape.vocab),
            *([max(shape.positions, self.tokens)] if shape.positions else []),
        ]
        tables = self._made(
            lambda: torch.nn.ModuleList(torch.nn.Embedding(count, shape.hidden) for count in rows)
        )
        positions = torch.arange(self.hidden_shape[1], device=self.hardware.device)

        def forward(_: None) -> Any:
            hidden = sharded_lookup(tables[0], ids, self.tensor)
            if shape.positions:
                hidden = hidden + tables[1](positions)
            return torch.nn.functional.dropout(hidden, shape.hidden_dropout)

        return Workload(tables, forward, None)

    def final_norm(self) -> Workload:
        norm = self._made(lambda: self._norm(self.shape.hidden))
        return Workload(norm, norm, self.hidden_shape)

    def head(self) -> Workload:
        shape, labels = self.shape, self._ids()
        head = self._made(lambda: torch.nn.Linear(shape.hidden, self.tensor.share(shape.vocab), bias=False))
        return Workload(
            head, lambda hidden: sharded_loss(head, hidden, labels, self.tensor), self.hidden_shape
        )

    def _local_shape(self) -> BlockShape:
        shape, share = self.shape, self.tensor.share
        widths = {key: share(value) for key, value in (shape.experts or {}).items() if key.endswith("hidden")}
        return shape._replace(
            heads=share(shape.heads),
            kv_heads=share(shape.kv_heads),
            ffn_hidden=share(shape.ffn_hidden),
            experts={**shape.experts, **widths} if shape.experts else None,
        )

    def _local_experts(self) -> int:
        return self.shape.experts["count"] // self.point.ep if self.shape.experts else 0

    def _routed_evenly(self, mlp: Any) -> Any:
        group = strided_group(self.point.ep, self.point.tp)
        mlp.experts = EvenExperts(mlp.experts, self._local_experts(), group, self.point.ep)
        return mlp

    def _local_layer(self) -> Any:
        if not transformers_version():
            return PlainLayer(self._local_shape())
        layer = transformers_layer(self._local_shape(), self._local_experts(), self.flash, self.plan.trace)
        if self.shape.experts:
            self._routed_evenly(layer.mlp)
        return layer

    def _mask(self) -> Any:
        """None where the kernel needs none."""
        window = self.shape.window if self.shape.window < self.tokens else 0
        if self.shape.images or (self.flash and not window):
            return None
        hardware = self.hardware
        hidden = torch.full(
            (1, 1, self.tokens, self.tokens), -1e4, dtype=hardware.dtype, device=hardware.device
        )
        return hidden.triu(1) + hidden.tril(-window) if window else hidden.triu(1)

    def _rotation(self) -> tuple[Any, Any]:
        width = self.shape.mla["qk_rope_head_dim"] if self.shape.mla else self.shape.head_dim
        speeds = 1e4 ** (-torch.arange(0, width, 2) / width)
        angles = torch.arange(self.tokens).view(1, -1, 1) * speeds.repeat(2)
        cos, sin = (
            part.to(self.hardware.device, self.hardware.dtype) for part in (angles.cos(), angles.sin())
        )
        return cos, sin

    def _mixer(self) -> tuple[Any, dict[str, Any]]:
        """With the arguments that it takes beside the hidden states."""
        shape, traced = self.shape, self.plan.trace
        if shape.mixer is None:
            attention = self._made(lambda: transformers_attention(self._local_shape(), self.flash, traced))
            return attention, {"attention_mask": self._mask(), "position_embeddings": self._rotation()}
        model = self._made(lambda: one_layer_model(shape, self.tensor.share, self.flash))
        mixer, arguments = cut_mixer(model, shape, self._random(self.batch, self.tokens, shape.hidden))
        if shape.mixer["attribute"] == "self_attn" and not shape.mixer.get("own_mask"):
            return with_core(mixer, self.flash, traced), {**arguments, "attention_mask": self._mask()}
        return mixer, arguments

    def _part(self, kind: str) -> Any:
        shape, local = self.shape, self._local_shape()
        arguments: dict[str, Any] = {}
        if kind == "mixer":
            inner, arguments = self._mixer()
        elif kind == "mlp":
            inner = self._made(lambda: transformers_mlp(local._replace(experts=None), 0))
        else:
            inner = self._made(lambda: self._routed_evenly(transformers_mlp(local, self._local_experts())))
        shares_norm = kind == "experts" and "mlp" in shape.parts  # LongCat's experts read the first MLP's.
        norm = torch.nn.Identity() if shares_norm else self._made(lambda: self._norm(shape.hidden))
        connection = self._made(lambda: hyper_connection(shape)) if shape.streams > 1 else None
        return Part(norm, Sharded(inner, self.tensor), arguments, connection)

    def _mixed_layer(self) -> Workload:
        shape = self.shape
        layer = torch.nn.Sequential(*map(self._part, shape.parts))
        inner = {kind: part.inner.inner for kind, part in zip(shape.parts, layer)}
        attention = getattr(inner.get("mixer"), "core", None)
        experts = inner["experts"].experts.local if "experts" in inner else None
        shared = tree_flatten(layer[0].arguments)[0]
        held_bytes = tensor_bytes(*(value for value in shared if isinstance(value, torch.Tensor)))
        sizes = (*self.hidden_shape[:2], *[shape.streams] * (shape.streams > 1), shape.hidden)
        return Workload(layer, layer, sizes, attention, experts, lambda: held_bytes)

    def layer(self) -> Workload:
        if self.shape.parts:
            return self._mixed_layer()
        shape, layer = self.shape, self._made(self._local_layer)
        attention, experts = layer.self_attn.core, layer.mlp.experts.local if shape.experts else None
        layer.self_attn, layer.mlp = Sharded(layer.self_attn, self.tensor), Sharded(layer.mlp, self.tensor)
        if shape.hidden_dropout:
            drop = torch.nn.Dropout(shape.hidden_dropout)
            layer.self_attn.register_forward_hook(lambda _, __, output: (drop(output[0]), None))
            layer.mlp.register_forward_hook(lambda _, __, output: drop(output))
        rotation, mask = self._rotation(), self._mask()

        def forward(hidden: Any) -> Any:
            return layer(hidden, attention_mask=mask, position_embeddings=rotation)

        held_bytes = tensor_bytes(mask, *rotation)
        return Workload(layer, forward, self.hidden_shape, attention, experts, lambda: held_bytes)

    def mtp(self) -> Workload:
        """It predicts one token further, with the model's own table and head, whose weights are not its."""
        embedding, layer, head, width = self.embedding(), self.layer(), self.head(), self.shape.hidden
        norms = self._made(lambda: torch.nn.ModuleList(self._norm(width) for _ in range(3)))
        mix = self._made(lambda: torch.nn.Linear(2 * width, width, bias=False))

        def forward(hidden: Any) -> Any:
            token, streams = norms[0](embedding.forward(None)), self.shape.streams > 1
            token = token.unsqueeze(2).expand_as(hidden) if streams else token
            output = layer.forward(mix(torch.cat((token, norms[1](hidden)), dim=-1)))
            return hidden + head.forward(norms[2](output.mean(2) if streams else output)).mean().to(
                hidden.dtype
            )

        return layer._replace(module=torch.nn.ModuleList([norms, mix, layer.module]), forward=forward)

    def patches(self) -> Workload:
        pixels = self._random(*self.hidden_shape[:2], self.shape.widths[0])
        rows = self.shape.positions
        parts = self._made(
            lambda: torch.nn.ModuleList(
                [
                    torch.nn.Linear(*self.shape.widths),
                    *([torch.nn.Embedding(rows, self.shape.hidden)] if rows else []),
                ]
            )
        )
        places = torch.arange(self.hidden_shape[1], device=self.hardware.device) % max(1, rows)
        return Workload(
            parts, lambda _: parts[0](pixels) + parts[1](places) if rows else parts[0](pixels), None
        )

    def projector(self) -> Workload:
        """`patches` is the merged ones, and the first width is that of one merged patch."""
        first, *inner, last = self.shape.widths

        def make() -> Any:
            if not inner:
                return torch.nn.Sequential(self._norm(first), torch.nn.Linear(first, last, bias=False))
            width = self.tensor.share(inner[0])
            mlp = torch.nn.Sequential(
                torch.nn.Linear(first, width), torch.nn.GELU(), torch.nn.Linear(width, last)
            )
            return torch.nn.Sequential(self._norm(first), Sharded(mlp, self.tensor))

        projector = self._made(make)
        return Workload(projector, projector, (*self.hidden_shape[:2], first))
