"""The constants that are fitted, with what was believed about each before the fit."""

from dataclasses import asdict
from typing import NamedTuple

from pipeline.spec.efficiency import Efficiency
from pipeline.spec.runtime import Runtime


class Prior(NamedTuple):
    """Standard deviations of a constant's logarithm. At 0, the constant does not vary that way."""

    base: float
    generation: float = 0.0
    framework: float = 0.0


TIME = {
    "matmul": Prior(0.1, generation=0.15, framework=0.03),
    "matmul_half_depth": Prior(0.5),
    "matmul_half_outputs": Prior(0.7),
    "misaligned": Prior(0.5),
    "grouped": Prior(0.1, generation=0.2),
    "attention": Prior(0.1, generation=0.15, framework=0.25),
    "older_attention": Prior(0.3),
    "attention_half_length": Prior(0.5),
    "memory": Prior(0.1, generation=0.1),
    "elementwise_passes": Prior(0.2, framework=0.3),
    "loss_passes": Prior(0.2, framework=0.4),
    "accumulation_bytes": Prior(0.4, framework=0.6),
    "routing_us": Prior(0.7),
    "launch_us": Prior(0.2, framework=0.3),
    "backward_launch": Prior(0.2),
    "transfer_launch": Prior(0.7, framework=0.7),
    "routing_launch": Prior(0.7),
    "host_sharpness": Prior(0.5),
    "intra_node": Prior(0.1, generation=0.15),
    "collective_us": Prior(0.5, framework=0.5),
    "concurrent_hidden": Prior(0.3, framework=0.5),
    "overlap_hidden": Prior(0.2),
    "optimizer_moved_bytes": Prior(0.2, framework=0.3),
    "straggling": Prior(0.7, framework=0.8),
    "sharded_sync_scale": Prior(0, framework=0.4),
    "step_overhead_s": Prior(0.7, framework=0.7),
    "unstated_network": Prior(0, framework=1.0),
}
MEMORY = {
    "activation_scale": Prior(0, framework=0.3),
    "allocator_slack": Prior(0, framework=0.7),
    "outside_torch_bytes": Prior(0, framework=0.5),
}

_FIRST_GUESSES = {
    "straggling": 0.005,
    "step_overhead_s": 0.006,
    "unstated_network": 1.0,
    "older_attention": 0.6,
}
CENTRES = {
    name: value
    for name, value in (asdict(Efficiency()) | asdict(Runtime()) | _FIRST_GUESSES).items()
    if name in TIME | MEMORY
}

NOT_FITTED = {
    # No run of the data is on an MI300X. Its best measured matmul is 51% of its peak, where A100, H100 and
    # B200 reach 87%, 80% and 78% (catalog/devices.csv).
    "cdna3": {"matmul": 0.63, "attention": 0.63},
}
