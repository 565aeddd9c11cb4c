"""What the launcher and the rewriter both need to know of a plan."""

from pipeline.frameworks.megatron_family import MegatronFamily
from pipeline.frameworks.registry import launchable
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy


def megatron_family(problem: Problem) -> MegatronFamily:
    """The job's target, to rewrite a script for."""
    framework = launchable(problem.job.target)
    if not isinstance(framework, MegatronFamily) or not framework.has_per_stage_launcher:
        raise InputError(
            f"Only Megatron's kind of script is rewritten. Export for {framework} without --script."
        )
    return framework


def per_stage_counts(strategy: Strategy) -> str | None:
    """As the per-stage launcher takes them; None where one count serves all ranks."""
    return ",".join(map(str, strategy.recompute_counts)) if strategy.shared_recompute_count is None else None
