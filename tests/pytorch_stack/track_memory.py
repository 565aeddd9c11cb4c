"""Prints the peak of torch's FSDPMemTracker for each TOML file, in torchtitan 0.2 on fake tensors.

The first argument is the world size. This is rank 0 of a fake process group, so pipelines cannot run.
"""

import json
import sys

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from tests.pytorch_stack.cpu import stand_in_for_gpu


def hide_shape_inference():
    """DTensor finds an output's shape by running the operation on fake tensors of the whole, unsharded size.

    They take no memory in a real run. In a run that is fake already the tracker cannot tell them from the
    rest, and books two whole fp32 copies of the logits for a tensor-parallel loss: 7.8 GiB for Llama 8B.
    """
    infer = ShardingPropagator._propagate_tensor_meta_non_cached

    def untracked(propagator, schema):
        with _disable_current_modes():
            return infer(propagator, schema)

    ShardingPropagator._propagate_tensor_meta_non_cached = untracked


def peak_bytes(path):
    config = ConfigManager().parse_args(["--job.config-file", path])
    degrees, training = config.parallelism, config.training
    replicas = degrees.data_parallel_replicate_degree, degrees.data_parallel_shard_degree
    tp = degrees.tensor_parallel_degree
    dims = ParallelDims(*replicas, 1, tp, 1, 1, 1, torch.distributed.get_world_size())
    dims.build_mesh()
    spec = get_train_spec(config.model.name)
    shape = spec.model_args[config.model.flavor]
    shape.update_from_config(config)
    with torch.device("meta"):
        model = spec.model_cls(shape)
    model, loss_of = spec.parallelize_fn(model, dims, config), spec.build_loss_fn(config)
    accumulated = training.global_batch_size // (training.local_batch_size * replicas[0] * replicas[1])
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        tokens = torch.zeros(training.local_batch_size, training.seq_len, dtype=torch.long)

        def passes():
            with get_train_context(tp > 1)():
                loss_of(model(tokens), tokens).backward()

        # The first step makes the optimizer's state.
        passes()
        optimizer.step()
        optimizer.zero_grad()
        with FSDPMemTracker(model, optimizer) as tracker:
            for _ in range(min(accumulated, 2)):
                passes()
                tracker.reset_mod_stats()
            optimizer.step()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    return {getattr(kind, "name", kind).lower(): size for kind, size in peak.items() if size}


if __name__ == "__main__":
    stand_in_for_gpu()
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.utils import get_train_context
    from torchtitan.models.llama3.infra import parallelize
    from torchtitan.protocols.train_spec import get_train_spec

    hide_shape_inference()
    # Recompute by operation keeps attention's output, but its list names only the GPU's kernels.
    parallelize._op_sac_save_list.add(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    torch.distributed.init_process_group("fake", rank=0, world_size=int(sys.argv[1]), store=FakeStore())
    for path in sys.argv[2:]:
        print(json.dumps(peak_bytes(path)), flush=True)
