"""What torchtitan needs in order to run without a GPU. Call this before importing it."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.distributed.fsdp import FSDPModule

# Data loading, TensorBoard and Triton kernels play no part in these runs.
_UNUSED_MODULES = (
    "datasets",
    "datasets.distributed",
    "torch.utils.tensorboard",
    "torchtitan.models.moe.kernels",
)


def stand_in_for_gpu():
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda device=None: "cpu"
    torch.cpu.get_device_properties = lambda device=None: SimpleNamespace(total_memory=2**30)
    torch.cpu.memory_stats = lambda device=None: {}
    torch.cpu.empty_cache = torch.cpu.reset_peak_memory_stats = lambda device=None: None
    set_divide_factor = FSDPModule.set_gradient_divide_factor

    def with_plain_sums(module, factor):  # gloo has no PREMUL_SUM
        set_divide_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = with_plain_sums
    sys.modules.update({name: MagicMock() for name in _UNUSED_MODULES})
