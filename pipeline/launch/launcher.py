"""Shell text that starts a plan whose ranks need different flags."""

import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files

from pipeline.launch.command import PER_STAGE_FILE
from pipeline.launch.flags import per_stage_counts
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy

PER_STAGE_VARIABLE = "STAGEWISE_PER_STAGE"
_HEADING = "# Stagewise: per-stage recompute. Every node must see this file."
_INSTALLED = re.compile(rf"{re.escape(_HEADING)}\r?\n(?s:.*?)\nmv -f [^\n]*\n\r?\n?")
_CALL = re.compile(rf'"?\${PER_STAGE_VARIABLE}"? [\d,]+ ')


def environment_line(name: str, value: str | None) -> str:
    return f"unset {name}" if value is None else f"export {name}={value}"


def per_stage_setup() -> str:
    """Writes `per_stage.py` at launch, so that the script stays one file. Nodes may do so at once."""
    draft = f'"${PER_STAGE_VARIABLE}.$HOSTNAME.$$"'
    return (
        f"{_HEADING}\n"
        f'export {PER_STAGE_VARIABLE}="$PWD/{PER_STAGE_FILE}"\n'
        f"cat > {draft} <<'PYTHON'\n"
        f"{files('pipeline.launch').joinpath('per_stage.py').read_text()}"
        "PYTHON\n"
        f'mv -f {draft} "${PER_STAGE_VARIABLE}"\n\n'
    )


def without_per_stage(code: str) -> str:
    """Undoes what an earlier export added."""
    return _CALL.sub("", _INSTALLED.sub("", code))


def launcher_script(
    problem: Problem, strategy: Strategy, environment: Mapping[str, str | None], flags: Sequence[str]
) -> str:
    """A whole script for users who have none. Its arguments are the entry point and the model's flags."""
    job, counts = problem.job, per_stage_counts(strategy)
    command = [
        f"exec torchrun --nnodes {job.nodes} --nproc_per_node {job.devices_per_node}",
        '--node_rank "${NODE_RANK:-0}" --master_addr "${MASTER_ADDR:-localhost}"',
        '--master_port "${MASTER_PORT:-29500}"',
        (f'"${PER_STAGE_VARIABLE}" {counts} ' if counts else "") + '"$@"',
        shlex.join(flags),
    ]
    lines = [
        "#!/usr/bin/env bash",
        f"# {strategy.describe()}, for {job.target}. On each node, with NODE_RANK and MASTER_ADDR set:",
        "#   bash THIS_FILE pretrain_gpt.py MODEL_AND_DATA_FLAGS...",
        "set -e",
        *(environment_line(name, value) for name, value in environment.items()),
        (per_stage_setup() if counts else "") + " \\\n    ".join(command),
    ]
    return "\n".join(lines) + "\n"
