"""The rules and flags that Megatron-LM shares with the frameworks that are built on it.

Sources: A is Megatron-LM's training/arguments.py and T its core/transformer/transformer_config.py, at commit
d98e8a64dd.
"""

from abc import abstractmethod
from collections.abc import Iterator

from pipeline.frameworks.base import Environment, Launchable
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout, Strategy

Core = tuple[int, int]
"""A version of Megatron core."""
Settings = dict[str, str | None]
"""Megatron's arguments by name. A switch has the value None, and several values are joined by spaces."""

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
SHARDING_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
"""Megatron FSDP's name for each ZeRO stage."""


class MegatronFamily(Launchable):
    @property
    @abstractmethod
    def core(self) -> Core:
        """The version of Megatron core underneath."""

    @property
    def usual_dispatcher(self) -> str:
        """That of a script which names none."""
        return "alltoall" if self.core >= (0, 21) else "allgather"

    @property
    def has_per_stage_launcher(self) -> bool:
        return True

    @property
    def has_fsdp(self) -> bool:
        return False

    @abstractmethod
    def split_settings(self, problem: Problem, strategy: Strategy) -> Settings | None:
        """The arguments that tell this split; None if there are none that can."""

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        shape, tp = problem.profile.shape, sharding.tp
        if shape and shape.kv_heads % tp and not tp % shape.kv_heads and self.core < (0, 16):  # T:1465
            yield f"tp {tp} above {shape.kv_heads} KV groups needs core 0.16, not {self}"
        if has_experts and sharding.etp != tp and self.core < (0, 10):  # The flag first ships in core 0.10.
            yield f"{self} has no expert tp of its own"
        if sharding.cp > 1 and not self.has_context_parallelism:
            yield f"context parallelism is not known to work on {self}"

    @property
    def has_context_parallelism(self) -> bool:
        return self.core >= (0, 5)

    def grid_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        if layout.dp % layout.ep and self.core < (0, 10):  # Experts got their own grid in core 0.10.
            yield f"on {self}, ep {layout.ep} must divide dp {layout.dp}"

    def zero_rejections(self, pp: int, zero: int, overlap: bool) -> Iterator[str]:
        if zero > 1 and not self.has_fsdp:
            yield f"ZeRO {zero} needs Megatron FSDP (core 0.14 or later), not {self}"
        if zero > 1 and pp > 1:  # A:1032 for torch's FSDP2; Megatron FSDP is not known to work in a pipeline.
            yield f"ZeRO {zero} needs pp 1"

    def can_split(self, problem: Problem, strategy: Strategy) -> bool:
        return self.split_settings(problem, strategy) is not None

    def flags(self, problem: Problem, strategy: Strategy) -> list[str]:
        layout = strategy.layout
        settings = self.settings(problem, strategy) | self.training_settings(problem, layout)
        return words_of(settings | self.kernel_settings(problem, layout))

    def settings(self, problem: Problem, strategy: Strategy) -> Settings:
        """The plan itself: sizes, split, batch, sharding, recompute and overlap."""
        layout, split = strategy.layout, self.split_settings(problem, strategy)
        if split is None:
            raise InputError(
                f"{self} has no flags for the split {','.join(map(str, strategy.layers_per_chunk))}."
            )
        settings: Settings = {
            "tensor_model_parallel_size": str(layout.tp),
            "pipeline_model_parallel_size": str(layout.pp),
        }
        if layout.sp:
            settings["sequence_parallel"] = None
        if layout.cp > 1:
            settings["context_parallel_size"] = str(layout.cp)
        if layout.ep > 1:
            settings["expert_model_parallel_size"] = str(layout.ep)
        # Left out, expert tp becomes tp. Before core 0.10 there is no flag, and it always is.
        if (layout.ep > 1 or layout.etp != layout.tp) and self.core >= (0, 10):
            settings["expert_tensor_parallel_size"] = str(layout.etp)
        settings |= split
        settings |= {
            "micro_batch_size": str(layout.micro_batch),
            "global_batch_size": str(problem.job.global_batch),
        }
        settings |= self.sharding_settings(problem, layout) | self.recompute_settings(problem, strategy)
        return settings | self.overlap_settings(problem, layout)

    @abstractmethod
    def sharding_settings(self, problem: Problem, layout: Layout) -> Settings:
        """Where weights, gradients and the optimizer's state are kept."""

    def recompute_settings(self, problem: Problem, strategy: Strategy) -> Settings:
        if strategy.layout.selective:
            modules = " ".join(strategy.layout.modules)
            named: Settings = {"recompute_modules": modules} if strategy.layout.recompute_modules else {}
            return {"recompute_granularity": "selective", **named}
        count = strategy.shared_recompute_count
        if not count:
            return {}
        # `uniform` would also rerun the MTP layers, which the plan does not pay for.
        is_uniform = strategy.recompute == "full" and not mtp_layers(problem)
        return {
            "recompute_granularity": "full",
            "recompute_method": "uniform" if is_uniform else "block",
            "recompute_num_layers": "1" if is_uniform else str(count),
        }

    def overlap_settings(self, problem: Problem, layout: Layout) -> Settings:
        return switches(
            overlap_grad_reduce=layout.overlap, overlap_param_gather=layout.overlap and layout.zero
        )

    def kernel_settings(self, problem: Problem, layout: Layout) -> Settings:
        """The kernels that the price assumes. They leave the arithmetic of training as it is."""
        return {}

    def training_settings(self, problem: Problem, layout: Layout) -> Settings:
        """The user's choices of arithmetic."""
        dtype, halved = problem.profile.dtype, problem.job.training.grad_dtype == "bf16"
        return switches(
            bf16=dtype == "bf16", fp16=dtype == "fp16", grad_reduce_in_bf16=dtype == "bf16" and halved
        )

    def environment(self, problem: Problem, layout: Layout) -> Environment:
        """A:1166 and A:1477."""
        if layout.zero > 1:
            return {CONNECTIONS: None}
        return {CONNECTIONS: "1"} if self.core < (0, 12) or self.needs_one_queue(problem, layout) else {}

    def needs_one_queue(self, problem: Problem, layout: Layout) -> bool:
        """Before Blackwell, tp and cp traffic starts ahead of the compute only if both share a queue."""
        is_exempt = problem.job.generation == "blackwell" and self.core >= (0, 13)
        return (layout.tp > 1 or layout.cp > 1) and not is_exempt


def even_split(strategy: Strategy) -> Settings:
    """For chunks that are all as large as the largest."""
    if strategy.layout.schedule == "dualpipev":  # MindSpeed halves each stage, and refuses a vpp flag.
        return {"schedules_method": "dualpipev"}
    largest = str(max(strategy.layers_per_chunk))
    return {"num_layers_per_virtual_pipeline_stage": largest} if strategy.layout.vpp > 1 else {}


def mtp_layers(problem: Problem) -> int:
    return sum(block.count for block in problem.profile.blocks if block.role == "mtp")


def has_experts(problem: Problem) -> bool:
    return any(block.role == "moe_layer" for block in problem.profile.blocks)


def cp_by_heads(problem: Problem, sharding: Sharding) -> bool:
    job, shape = problem.job, problem.profile.shape
    if shape is None or problem.profile.source != "estimated":
        return job.training.cp_type == "all_to_all" or bool(shape and shape.ring_fails(job.seq_len))
    return shape.cp_by_heads(job.training.cp_type, job.seq_len, sharding.tp * sharding.cp)


def words_of(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in (option_name(name), *(value or "").split())]


def switches(**wanted: object) -> Settings:
    """Those whose condition holds."""
    return {name: None for name, applies in wanted.items() if applies}
