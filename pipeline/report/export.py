"""Prints an export."""

import re
import sys
from collections.abc import Mapping
from typing import TextIO

from pipeline.launch.launcher import environment_line
from pipeline.report.terminal import notice
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy


def print_verbatim(text: str, file: TextIO | None = None) -> None:
    """Unwrapped, so that it can be pasted; but a script cannot send the terminal control codes."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", text.rstrip("\n")), file=file, flush=True)


def print_command(command: str, is_saved: bool) -> None:
    notice("On every node, run:" if is_saved else "Save it (-o FILE), and on every node run:")
    print_verbatim(command, sys.stderr)


def print_heading(reference: str, problem: Problem, strategy: Strategy) -> None:
    job = problem.job
    cluster = f"{job.nodes} x {job.devices_per_node} devices"
    notice(f"{reference}: {strategy.describe()}, on {cluster}, for {job.target}.")


def print_environment(environment: Mapping[str, str | None]) -> None:
    for name, value in environment.items():
        notice(f"On every node, first: {environment_line(name, value)}")
