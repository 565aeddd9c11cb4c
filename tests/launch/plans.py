"""Problems and random legal plans, and real bash with stand-ins for the launchers."""

import os
import subprocess
from pathlib import Path

from pipeline.frameworks.registry import launchable, parse_target
from pipeline.spec.curves import Curves
from pipeline.spec.problem import Job, Problem
from pipeline.spec.profile import Block, ProfileInfo
from pipeline.spec.strategy import Layout, Strategy

SCRIPTS = Path(__file__).parent / "scripts"
CASES = Path(__file__).parent / "cases"
TARGETS = [f"megatron@0.{minor}" for minor in (8, 10, 12, 13, 16)] + [
    f"mindspeed@{version}" for version in ("1.0", "1.1", "1.2", "1.0.0", "2.0.0", "2.3.0")
]


def problem_for(strategy, target="megatron", dense=0, mtp=0, global_batch=512):
    layers, devices = sum(strategy.layers_per_chunk), strategy.layout.devices
    body = [Block("layer", "layer", dense), Block("moe", "moe_layer", layers - dense)]
    blocks = [*(body if dense else [Block("layer", "layer", layers)]), Block("mtp", "mtp", mtp)]
    profile = ProfileInfo(
        "test", "test", tuple(block for block in blocks if block.count), "bf16", "estimated"
    )
    per_node = 8 if devices % 8 == 0 else devices
    job = Job(devices // per_node, per_node, global_batch, 4096, 2**36, parse_target(target))
    return Problem(profile, Curves((), ()), job)


def _random_split(rng, layers, pp, vpp):
    chunks, form = pp * vpp, rng.choice(["even", "ends", "any", "any"])
    split = [layers // chunks] * chunks
    if form == "ends" and pp > 1:
        first = rng.randrange(2 * split[0] + 1)
        split = [first, *split[1 : pp - 1], 2 * split[0] - first] * vpp
    elif form == "any":
        cuts = sorted(rng.sample(range(layers + 1), chunks - 1))
        split = [end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True)]
    return tuple(split)


def random_plan(rng, target, layers=None, dense=0, mtp=0):
    """Any plan whose split the target can be told."""
    parsed = launchable(parse_target(target))
    while True:
        tp, pp = rng.choice([1, 2, 4, 8]), rng.choice([1, 2, 3, 4, 8])
        vpp = rng.choice([1, 1, 2, 4]) if pp > 1 else 1
        ep = rng.choice([1, 2, 8]) if dense else 1
        total = layers or pp * vpp * rng.randint(1, 5) + dense * rng.choice([1, pp * vpp])
        layout = Layout(
            tp=tp,
            sp=tp > 1 and rng.random() < 0.6,
            cp=rng.choice([1, 1, 2]),
            ep=ep,
            etp=rng.choice([1, tp]) if dense and parsed.core >= (0, 10) else tp,
            pp=pp,
            vpp=vpp,
            dp=rng.choice([2, 8]),
            micro_batch=rng.choice([1, 2, 4]),
            zero=rng.randrange(4 if pp == 1 and parsed.core >= (0, 14) else 2),
            selective=rng.random() < 0.2,
            overlap=rng.random() < 0.3,
        )
        split = _random_split(rng, total, pp, vpp)
        shared = (rng.choice([0, 1, max(split)]),) * pp
        counts = rng.choice([shared, shared, tuple(rng.randrange(3) for _ in range(pp))])
        strategy = Strategy(layout, split, (0,) * pp if layout.selective else counts)
        if sum(split) == total > dense:
            problem = problem_for(strategy, target, dense, mtp)
            if parsed.can_split(problem, strategy):
                return problem, strategy


def run_bash(script, folder, *arguments, **environment):
    """The words that the script gives its launcher, and the variable of interest as the launcher sees it."""
    tools = folder / "tools"
    if not tools.exists():
        tools.mkdir()
        printer = '#!/bin/bash\nprintf "%s\\0" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"\n'
        passer = '#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nSLURM_PROCID=0 exec "$@"\n'
        for name, text in {
            "torchrun": printer,
            "python": printer,
            "deepspeed": printer,
            "srun": passer,
        }.items():
            (tools / name).write_text(text)
            (tools / name).chmod(0o755)
    environment["PATH"] = f"{tools}{os.pathsep}{os.defpath}"
    done = subprocess.run(
        ["bash", script, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), Path(script).read_text()
    connections, *words = done.stdout.split("\0")[:-1]
    return words, connections
