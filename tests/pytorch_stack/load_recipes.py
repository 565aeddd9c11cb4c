"""Loads Python recipes in torchtitan 0.4, through its own checks, and prints what each one holds.

That release needs a newer torch to train. Its configs only need the imports that are stood in for here.
"""

import json
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch.distributed.pipelining

from tests.pytorch_stack.cpu import stand_in_for_gpu

_UNUSED_PACKAGES = ("grain", "renderers", "torch_checkpointing", "attn_gym")


class _Anything(type):
    """A class that can be derived from, indexed and asked for any name."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__init__": lambda self, *args, **options: None})

    def __getitem__(cls, index):
        return cls


class _EmptyPackages:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in _UNUSED_PACKAGES else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(_Anything("", (), {}), name)


def described(config):
    from torchtitan.models.common.linear import Linear

    config.parallelism.__post_init__()
    config.training.__post_init__()
    config.__post_init__()
    linears = [(name, each) for name, each, _, _ in config.model.traverse(Linear.Config)]
    return {
        "sizes": [len(config.model.layers), config.model.dim, config.model.vocab_size],
        "tokens_per_step": config.training.num_tokens_per_train_step,
        "remat": type(config.activation_remat).__name__,
        "loss": type(config.loss).__qualname__,
        "adapted": sorted({name.rpartition(".")[2] for name, each in linears if hasattr(each, "rank")}),
    }


if __name__ == "__main__":
    stand_in_for_gpu()
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        setattr(torch.distributed.pipelining, name, getattr(torch.distributed.pipelining, name, None))
    sys.meta_path.insert(0, _EmptyPackages())
    for path in sys.argv[1:]:
        print(json.dumps(described(runpy.run_path(path)["plan"]())), flush=True)
