# mypy: allow-subclassing-any
"""The memory of one block: what its forward pass leaves allocated, and the peak above that."""

from __future__ import annotations

import contextlib
import gc
import time
from typing import Any, Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint

from pipeline.profiler.worker.adapter import Adapter, tensor_bytes
from pipeline.profiler.worker.passes import Passes

_RELEASE_S = 0.025
"""Gloo's threads let go of a collective's tensors after it returns: up to 3 ms later on a busy machine."""


def _tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


class _StorageCounter(TorchDispatchMode):
    """For CPU and fake tensors, which have no allocator to ask: follows each storage that an op makes."""

    def __init__(self, release_s: float) -> None:
        super().__init__()
        self._sizes: dict[Any, int] = {}
        self._peak_bytes = 0
        self._release_s, self._lent = release_s, False

    def live_bytes(self) -> int:
        """After a collective, it waits until nothing more is freed."""
        while self._lent:
            before_bytes = self._held_bytes()
            time.sleep(self._release_s)
            self._lent = self._held_bytes() < before_bytes
        return self._held_bytes()

    def _held_bytes(self) -> int:
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        return sum(self._sizes.values())

    def peak_bytes(self) -> int:
        return self._peak_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {StorageWeakRef(tensor.untyped_storage()) for tensor in _tensors_in((args, kwargs))}
        for tensor in _tensors_in(result):
            storage = StorageWeakRef(tensor.untyped_storage())
            if storage not in given:
                self._sizes[storage] = tensor.untyped_storage().nbytes()
        self._lent |= func.namespace == "c10d"
        self._peak_bytes = max(self._peak_bytes, self._held_bytes())
        return result


class _AllocatorCounter:
    """The device allocator's own counters, which also see inside fused kernels."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._start_bytes = api.memory_allocated()
        api.reset_peak_memory_stats()

    def live_bytes(self) -> int:
        return int(self._api.memory_allocated() - self._start_bytes)

    def peak_bytes(self) -> int:
        return int(self._api.max_memory_allocated() - self._start_bytes)


def _counting(adapter: Adapter) -> Any:
    if adapter.hardware.api:
        return contextlib.nullcontext(_AllocatorCounter(adapter.hardware.api))
    return _StorageCounter(0.0 if adapter.plan.trace else _RELEASE_S)


@contextlib.contextmanager
def _recomputed(module: Any) -> Iterator[None]:
    """Make `module` keep only its inputs, as selective recompute does."""
    original = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(original, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _kept_bytes(passes: Passes, counter: Any, loss: Any) -> int:
    """Read the counter once the loss, which is ours, is all that is held beside the saved activations."""
    return 0 if passes.frozen else max(0, int(counter.live_bytes()) - tensor_bytes(loss))


def measure_sizes(passes: Passes) -> dict[str, int]:
    """Call after a warm-up, when the gradients and the framework's own buffers exist."""
    workload, adapter = passes.workload, passes.adapter
    live: dict[str, int] = {}
    gc.collect()
    with _counting(adapter) as counter:

        def note(name: str) -> None:
            if name in ("experts", "experts end"):
                live[name] = counter.live_bytes()

        loss = passes.forward(note)
        activation_bytes = _kept_bytes(passes, counter, loss)
        passes.backward(loss, note)
        sizes = {
            "output_bytes": passes.output_bytes,
            "weight_bytes": tensor_bytes(*workload.module.parameters()),
            "activation_bytes": activation_bytes,
            "workspace_bytes": counter.peak_bytes() - activation_bytes,
            "held_bytes": workload.held_bytes(),
        }
    del loss
    if workload.experts is not None:
        sizes["expert_weight_bytes"] = tensor_bytes(*workload.experts.parameters())
        sizes["expert_activation_bytes"] = min(activation_bytes, live["experts end"] - live["experts"])
    if workload.attention is not None and not passes.frozen:
        with _counting(adapter) as counter, _recomputed(workload.attention):
            kept_bytes = _kept_bytes(passes, counter, passes.forward(lambda name: None))
        sizes["selective_bytes"] = max(0, activation_bytes - kept_bytes)
    return sizes
