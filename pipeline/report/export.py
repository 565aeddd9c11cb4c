"""Prints an export."""

import re
from collections.abc import Mapping

from pipeline.launch.launcher import environment_line
from pipeline.report.terminal import notice
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy


def print_verbatim(text: str) -> None:
    """Unwrapped, so that it can be pasted; but a script cannot send the terminal control codes."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "?", text.rstrip("\n")), flush=True)


def print_heading(reference: str, problem: Problem, strategy: Strategy) -> None:
    job = problem.job
    cluster = f"{job.nodes} x {job.devices_per_node} devices"
    notice(f"{reference}: {strategy.describe()}, on {cluster}, for {job.target}.")


def print_environment(environment: Mapping[str, str | None]) -> None:
    for name, value in environment.items():
        notice(f"On every node, first: {environment_line(name, value)}")
