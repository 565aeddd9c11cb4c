"""torchtitan, DeepSpeed, peft and Megatron-Bridge, for the tests that run exported plans in them.

Each set is installed once into a folder of its own in the virtual environment. Their dependencies are listed
here and not resolved, so that they use the installed torch and transformers and change no installed version.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
_CACHE = Path(sys.prefix) / "pytorch-stack"
_SETS = {
    "torchtitan-0.2": "torchtitan==0.2.2 torchdata==0.11.0 einops==0.8.2 tomli==2.5.0 tyro==1.0.17 "
    "typeguard==4.7.0 docstring_parser==0.18.0",
    "deepspeed": "deepspeed==0.20.3 peft==0.22.0 accelerate==1.16.0 einops==0.8.2 hjson==3.1.0 "
    "msgpack==1.2.4 ninja==1.13.2 py-cpuinfo==9.0.0 psutil==7.2.2",
    "torchtitan-0.4": "torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2 einops==0.8.2",
    "megatron-bridge": "megatron-bridge==0.8.0",
}


def installed(name):
    """The folder that holds this set of packages."""
    folder = _CACHE / name
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / f"{name}.lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=_CACHE) as draft:
                target = Path(draft) / name
                options = [
                    "--quiet",
                    "--no-deps",
                    "--no-compile",
                    "--ignore-requires-python",
                    "--target",
                    target,
                ]
                pip = [sys.executable, "-m", "pip", "install", *options, *_SETS[name].split()]
                subprocess.run(pip, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})
                target.rename(folder)
    return folder


def environment(name):
    """For a process that imports this set of packages."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [installed(name), ROOT])),
        "OMP_NUM_THREADS": "1",
    }
