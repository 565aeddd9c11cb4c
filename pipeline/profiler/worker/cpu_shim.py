"""Lets megatron-core run on CPU ranks with gloo.

Megatron assumes a CUDA device in a dozen places. The shim patches torch and Megatron for the whole process,
so it belongs in worker processes only, and only where there is no accelerator.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
import typing
import warnings
from typing import Any, Callable
from unittest import mock


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _no_context(*args: Any, **kwargs: Any) -> Any:
    return contextlib.nullcontext()


class _TritonStandIn:
    """An importer of modules that accept anything. From core 0.19, Megatron imports triton to define kernels
    that a CPU never runs, and a CPU's torch comes without it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        is_ours = name.partition(".")[0] == "triton" and not name.startswith("triton.backends")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> Any:
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="3.4.0")

    def exec_module(self, module: Any) -> None:
        pass


def _shim_python() -> None:
    """All that core 0.17 and later need of Python 3.12."""
    if not hasattr(typing, "override"):
        vars(typing)["override"] = lambda method: method
        warn = warnings.warn
        vars(warnings)["warn"] = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)


def _import_megatron() -> None:
    for name in ("torch._dynamo", "torch.utils.flop_counter"):
        importlib.import_module(name)  # First, so that torch knows whether it has a real triton.
    _shim_python()
    if importlib.util.find_spec("triton") is None:
        sys.meta_path.append(_TritonStandIn())
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # The compiler would take the stand-in for real.
    importlib.import_module("megatron.core")


def _redirected_to_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _shim_devices(torch: Any) -> None:
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = _nothing
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("zeros", "ones", "empty", "tensor"):
        setattr(torch, name, _redirected_to_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    stream = types.SimpleNamespace(wait_stream=_nothing, synchronize=_nothing)
    stream.record_event = lambda: stream
    torch.cuda.Stream = torch.cuda.current_stream = lambda *args, **kwargs: stream
    torch.cuda.stream = _no_context


def _shim_all_to_all(dist: Any) -> None:
    """The token dispatcher leaves its split sizes as tensors, which gloo refuses."""
    exchange = dist.all_to_all_single

    def as_integers(sizes: Any) -> list[int] | None:
        return None if sizes is None else [int(size) for size in sizes]

    def all_to_all_single(
        output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **kwargs: Any
    ) -> Any:
        sizes = as_integers(output_split_sizes), as_integers(input_split_sizes)
        return exchange(output, input, *sizes, **kwargs)

    dist.all_to_all_single = all_to_all_single


def _shim_megatron(torch: Any) -> None:
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    random.CudaRNGStatesTracker.fork = _no_context
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = _nothing
    # From core 0.19, RoPE asks for torch.device("cuda", current_device()).
    rotary_pos_embedding.torch = types.SimpleNamespace(
        **{**vars(torch), "device": lambda *_: torch.device("cpu")}
    )
    # Core 0.16.1 reads this name in the router even when Transformer Engine is absent.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None

    def norm(cls: Any, config: Any, hidden_size: int, eps: float = 1e-5, **kwargs: Any) -> Any:
        """The original asserts against sequence parallelism, which needs only this mark."""
        kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
        module = kind(hidden_size, eps=eps)
        for parameter in module.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return module

    WrappedTorchNorm.__new__ = norm


@functools.lru_cache(maxsize=None)
def install_cpu_shim() -> None:
    """Call before building a model, with `use_cpu_initialization=True`. A second call does nothing."""
    import torch

    _import_megatron()  # Its imports must see the real torch.

    _shim_devices(torch)
    _shim_all_to_all(torch.distributed)
    _shim_megatron(torch)
