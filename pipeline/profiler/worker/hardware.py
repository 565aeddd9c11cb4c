"""The one place that knows how CUDA, Ascend and the CPU differ."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import resource
import time
from pathlib import Path
from typing import Any

import torch

_BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}
_TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_HOST_SHARE = 0.8
"""Of the free memory, for all CPU ranks together."""
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def device_kind() -> str:
    if is_installed("torch_npu"):
        importlib.import_module("torch_npu")  # It adds `torch.npu`.
        if torch.npu.is_available():
            return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _proc_field(file: str, name: str) -> str | None:
    with contextlib.suppress(OSError):
        match = re.search(rf"^{name}\s*:\s*(.+?)(?: kB)?$", Path("/proc", file).read_text(), re.MULTILINE)
        return match[1] if match else None
    return None


def _free_host_bytes() -> int:
    """What the machine, and the container if there is one, can still give."""
    free_bytes = int(_proc_field("meminfo", "MemAvailable") or 2**52) * 1024
    with contextlib.suppress(OSError, ValueError):
        free_bytes = min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free_bytes


class Hardware:
    """This rank's device."""

    def __init__(self, kind: str, local_rank: int, ranks_per_node: int, dtype: str | None) -> None:
        self.kind = kind
        self.backend = _BACKENDS[kind]
        self.ranks_per_node = ranks_per_node
        self.dtype_name = dtype or ("fp32" if kind == "cpu" else "bf16")
        self.dtype = getattr(torch, _TORCH_DTYPES[self.dtype_name])
        self.api = None if kind == "cpu" else getattr(torch, kind)
        """`torch.cuda` or `torch.npu`."""
        self.device = torch.device("cpu")
        if self.api:
            # Slurm can show each task its own device alone.
            self.device = torch.device(kind, local_rank % self.api.device_count())
            self.api.set_device(self.device)

    @property
    def name(self) -> str:
        return str(self.api.get_device_name(self.device)) if self.api else "cpu"

    @property
    def memory_bytes(self) -> int:
        if self.api:
            return int(self.api.get_device_properties(self.device).total_memory)
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // self.ranks_per_node

    def versions(self) -> dict[str, str]:
        versions = {"torch": str(torch.__version__)}
        if self.kind == "cuda":
            versions["cuda"] = str(torch.version.cuda)
            versions["cudnn"] = str(torch.backends.cudnn.version())
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        if self.kind == "npu":
            versions["torch_npu"] = importlib.import_module("torch_npu").__version__
        return versions

    def tags(self) -> dict[str, str]:
        if self.api:
            return {}
        processor = _proc_field("cpuinfo", "model name") or os.uname().machine
        return {"processor": processor, "threads_per_rank": str(torch.get_num_threads())}

    def limit_memory(self, limit_bytes: int | None) -> None:
        """Make the allocator refuse more. A CPU rank always has a limit, or the kernel would kill at will."""
        if self.api:
            if limit_bytes:
                self.api.set_per_process_memory_fraction(min(1.0, limit_bytes / self.memory_bytes))
            return
        used_kib = _proc_field("self/status", "VmData")
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if used_kib and hard == resource.RLIM_INFINITY:
            share_bytes = int(_HOST_SHARE * _free_host_bytes()) // self.ranks_per_node
            allowed = int(used_kib) * 1024 + min(limit_bytes or share_bytes, share_bytes)
            resource.setrlimit(resource.RLIMIT_DATA, (allowed, hard))

    def mark(self) -> Any:
        """A moment in the device's queue of work."""
        if not self.api:
            return time.perf_counter()
        event = self.api.Event(enable_timing=True)
        event.record()
        return event

    def elapsed_us(self, start: Any, end: Any) -> float:
        if not self.api:
            return float(end - start) * 1e6
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def line_up(self) -> None:
        """Return on all ranks together, with their devices idle."""
        torch.distributed.barrier()
        if self.api:
            self.api.synchronize()
