"""The counter of memory for devices that have no allocator to ask."""

import threading

import torch
import torch.distributed as dist

from pipeline.profiler.worker.memory import _StorageCounter


def test_a_tensor_that_the_backend_lets_go_late_is_not_counted(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with _StorageCounter(release_s=0.5) as counter:
            kept, lent = torch.ones(100), [torch.ones(1000)]
            dist.all_reduce(lent[0])
            threading.Timer(0.02, lent.clear).start()
            assert counter.live_bytes() == kept.nbytes
            assert counter.peak_bytes() == 4400
    finally:
        dist.destroy_process_group()
