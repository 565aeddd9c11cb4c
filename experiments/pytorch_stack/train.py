"""Trains exported plans in real torchtitan 0.2 and DeepSpeed, on two CPU ranks. It takes a few minutes.

python -m experiments.pytorch_stack.train
"""

import tempfile
from pathlib import Path

from tests.pytorch_stack.running import in_deepspeed, in_torchtitan

TORCHTITAN = (
    {"zero": 0},
    {"zero": 2, "micro_batch": 2},
    {"recompute": "3"},
    {"pp": 2, "layers_per_stage": "4,2", "recompute": "full"},
    {"pp": 2, "vpp": 2},
    {"pp": 2, "vpp": 2, "schedule": "zb-1p"},
    {"pp": 2, "vpp": 1, "schedule": "zb-1p"},
    {"pp": 2, "schedule": "dualpipev"},
)
DEEPSPEED = ({"zero": 1}, {"zero": 2, "offload": "optimizer"}, {"zero": 3, "offload": "parameters"})


def main():
    with tempfile.TemporaryDirectory() as folder:
        for options, ranks in zip(TORCHTITAN, in_torchtitan(Path(folder), *TORCHTITAN), strict=True):
            print("torchtitan", options, ranks, flush=True)
        for options in DEEPSPEED:
            print("deepspeed", options, in_deepspeed(Path(folder), **options)[0], flush=True)


if __name__ == "__main__":
    main()
