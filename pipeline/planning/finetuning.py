"""Turns the problem of training every weight on whole sequences into that of LoRA, or of packed documents."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.analytic.lora import NF4_BYTES, Adapters, Speeds, has_weights, with_adapters
from pipeline.analytic.masks import squared_runs
from pipeline.analytic.operations import block_table
from pipeline.analytic.table import Op, Work
from pipeline.spec.checks import check_size
from pipeline.spec.curves import BlockPoint, Curves
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.lora import ALL_LINEAR, adapted_matrices
from pipeline.spec.model import Model, distinct_blocks
from pipeline.spec.precision import LOW_PRECISIONS
from pipeline.spec.problem import Problem
from pipeline.spec.profile import IMAGE_ROLES, LAYER_ROLES, ProfileInfo
from pipeline.spec.rates import ELEMENT_BYTES
from pipeline.spec.recipe import Assumed, Recipe
from pipeline.spec.units import DTYPE_BYTES

_UNKNOWN_DEVICE = Speeds(1.6e6, 3e8)
"""Those of an A100."""
_MEMORY_SHARE = 0.8
_ATTENTION_BACKWARD = 2.5
"""Over its forward pass, which it repeats."""


def with_lora_defaults(recipe: Recipe, assumed: Assumed) -> Recipe:
    if recipe.packed_mean_len is not None:
        check_size("--packed-mean-len", recipe.packed_mean_len)
    if recipe.lora_rank is None:
        if recipe.lora_targets or recipe.qlora:
            raise InputError(
                f"{'--qlora' if recipe.qlora else '--lora-targets'} needs --lora-rank, such as 16."
            )
        return recipe
    check_size("--lora-rank", recipe.lora_rank)
    if recipe.qlora and recipe.precision in LOW_PRECISIONS:
        raise InputError(f"--qlora multiplies in 16 bits, so it excludes --precision {recipe.precision}.")
    targets = assumed.fill("lora_targets", recipe.lora_targets, ALL_LINEAR)
    adapted_matrices(targets)
    return replace(recipe, lora_targets=targets)


def with_lora(problem: Problem, device: Device | None) -> Problem:
    training, info, job = problem.job.training, problem.profile, problem.job
    if not training.lora_rank:
        return problem
    if (model := info.shape) is None:
        raise InputError(f"LoRA needs the model's shape, which the profile {info.name} lacks. Give --model.")
    adapters = Adapters(
        training.lora_rank, adapted_matrices(str(training.lora_targets)), bool(training.qlora)
    )
    points = tuple(_adapted_points(problem, model, adapters, device))
    dense, routed = [0, 0], [0, 0]
    for count, op in _operations(model, job.seq_len, LAYER_ROLES):
        sums = routed if op.part == "routed_experts" else dense
        sums[0] += count * adapters.parameters(op)
        sums[1] += count * op.parameters
    runtime = replace(
        problem.runtime,
        adapter_share=dense[0] / max(dense[1], 1),
        expert_adapter_share=routed[0] / max(routed[1], 1),
        frozen_weight_bytes=NF4_BYTES if adapters.quantised else None,
        placeholder_gradients=False,
    )
    skipped = sum(count * op.flops for count, op in _operations(model, job.seq_len) if has_weights(op))
    flops = problem.model_flops_per_step and problem.model_flops_per_step - job.global_batch * skipped
    return replace(
        problem, curves=replace(problem.curves, blocks=points), runtime=runtime, model_flops_per_step=flops
    )


def _operations(model: Model, seq_len: int, roles: tuple[str, ...] = ()) -> Iterator[tuple[int, Op]]:
    for block in distinct_blocks(model.blocks()):
        if block.role in roles or not roles:
            yield from ((block.count, op) for op in block_table(model, block, Work(1, seq_len)).operations)


def _adapted_points(
    problem: Problem, model: Model, adapters: Adapters, device: Device | None
) -> Iterator[BlockPoint]:
    info, size = problem.profile, DTYPE_BYTES[problem.profile.dtype]
    speeds = _UNKNOWN_DEVICE
    if device:
        peak = dict(device.peaks).get(info.dtype, max(dict(device.peaks).values()))
        speeds = Speeds(_MEMORY_SHARE * device.memory_bytes_per_s / 1e6, peak / 1e6)
    low = LOW_PRECISIONS.get(info.precision or "")
    kept_share = ELEMENT_BYTES[low.dtype] / size if low else 1.0
    roles, own = {block.name: block.role for block in info.blocks}, model.blocks()
    # An imported profile names its blocks in its own way.
    blocks = {block.role: block for block in reversed(own)} | {block.name: block for block in own}
    for point in problem.curves.blocks:
        role = roles.get(point.block, "")
        block = blocks.get(point.block) or blocks.get(role)
        if point.cost is None or block is None or role in IMAGE_ROLES:
            yield point
        elif role == "embedding":  # Nothing in front of it learns.
            yield point._replace(
                cost=point.cost._replace(backward_us=0.0, weight_gradient_us=0.0, workspace_bytes=0.0)
            )
        else:
            table = block_table(model, block, Work(point.micro_batch, point.seq_len, point.sharding, size))
            cost = with_adapters(point.cost, table, adapters, speeds, kept_share)
            yield point._replace(cost=cost, label="estimated")


def with_packing(info: ProfileInfo, curves: Curves, mean_len: int) -> Curves:
    """For a profile of whole sequences. Attention's time falls with the pairs of tokens that it covers."""
    layers = {block.name for block in info.blocks if block.role in (*LAYER_ROLES, "mtp")}
    points = []
    for point in curves.blocks:
        if (cost := point.cost) and point.block in layers and mean_len < point.seq_len:
            if cost.selective_us is None or info.attention == "unfused":
                raise InputError(
                    f"--packed-mean-len needs flash attention's time, which {info.name} lacks. "
                    "Measure one with stagewise profile, or leave out --profile."
                )
            reach = min(point.seq_len, _window(info, point.block) or point.seq_len)
            saved_us = cost.selective_us * max(
                1 - squared_runs(point.seq_len, mean_len) / (point.seq_len * reach), 0
            )
            cost = cost._replace(
                forward_us=cost.forward_us - saved_us,
                backward_us=max(
                    cost.backward_us - _ATTENTION_BACKWARD * saved_us, cost.forward_us - saved_us
                ),
                selective_us=cost.selective_us - saved_us,
                allgather_us=None,
                deepep_us=None,
                hybridep_us=None,
            )
            point = point._replace(cost=cost, label="estimated")
        points.append(point)
    return replace(curves, blocks=tuple(points))


def _window(info: ProfileInfo, block: str) -> int | None:
    known = info.shape and any(
        each.name == block and each.role in LAYER_ROLES for each in info.shape.blocks()
    )
    return info.shape.layer_kind(block).window if info.shape and known else None
