"""What a search says beside its ranking: what it assumed, what it left out, and what would help."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from pipeline.search import legality
from pipeline.search.chain import Floats
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.pool import Found, Pool
from pipeline.search.split.solver import MOST_MIXED_LAYERS
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem, Space
from pipeline.spec.result import Candidate, Rejection
from pipeline.spec.strategy import Layout
from pipeline.spec.units import GIB, MIB

_WORTH_SAYING = 0.001
_LEADERS = 10
_PER_STAGE_TRIED = 40
_NEAREST_TRIED = 64


def counts_by_reason(rejections: Sequence[Rejection]) -> str:
    counts = Counter(rejection.reason for rejection in rejections)
    return ", ".join(f"{reason} {count:,}" for reason, count in counts.most_common())


def nothing_legal(problem: Problem, rejections: Sequence[Rejection]) -> InputError:
    job = problem.job
    lines = [
        f"No layout of {job.devices} devices can run a global batch of {job.global_batch} on {job.target}."
    ]
    if not rejections:
        return InputError(
            f"{lines[0]} No pp gives the dp that was asked for: dp is devices / (tp x cp x pp)."
        )
    lines.append(f"Rejected: {counts_by_reason(rejections)}. For example:")
    # The layout with the fewest replicas asks the least of the batch, so it comes nearest to working.
    examples: dict[str, Rejection] = {}
    for rejection in sorted(rejections, key=lambda found: found.layout.dp * found.layout.micro_batch):
        examples.setdefault(rejection.reason, rejection)
    lines += [f"- {example.detail}" for example in examples.values()]
    if legality.TARGET in examples:
        lines.append("Another --target may accept more.")
    return InputError("\n".join(lines))


def assumptions(model: CostModel, layouts: Sequence[Layout]) -> list[str]:
    """What the figures of these layouts rest on, beyond the profile's samples."""
    problem = model.problem
    notes = [note for layout in layouts for note in model.evidence(layout).notes]
    costs = [point.cost for point in problem.curves.blocks if point.cost]
    if all(cost.optimizer_us is None for cost in costs):
        notes.append("The profile did not time the optimizer step, so that is estimated from the parameters.")
    if model.has_experts and all(cost.expert_weight_bytes is None for cost in costs):
        notes.append(
            "The profile does not single out expert weights, so all of an MoE layer counts as experts."
        )
    if model.has_experts and problem.job.imbalance == 1:
        notes.append("Routing is taken as even; --imbalance 1.3 prices a rank with 30% more tokens.")
    elif model.has_experts and all(cost.expert_us is None for cost in costs):
        notes.append("The profile does not time the experts apart, so --imbalance scales whole MoE layers.")
    lengths = {point.seq_len for point in problem.curves.blocks}
    if len(lengths) == 1 and problem.job.seq_len not in lengths:
        notes.append(
            f"The profile has sequence length {min(lengths)} only, so attention's growth is a guess. "
            f"Measure --seq-len {problem.job.seq_len} before relying on this."
        )
    return list(dict.fromkeys(notes))


def on_the_best(
    model: CostModel, space: Space, pool: Pool, best: Sequence[Found], candidates: Sequence[Candidate]
) -> list[str]:
    notes = assumptions(model, [candidate.strategy.layout for candidate in candidates[:_LEADERS]])
    first, problem = candidates[0], model.problem
    if space.recompute == "auto":
        notes.append(_per_stage_gain(problem, pool, best, first))
    layout = first.strategy.layout._replace(overlap=True)
    if not space.overlap and not any(
        legality.sharding_refusals(problem.job.target, layout.pp, layout.zero, True)
    ):
        overlapped = price_all(model, model.costs([layout]), [replace(first.strategy, layout=layout)])[0]
        gain = 1 - overlapped.step_time_s / first.step_time_s if first.step_time_s else 0
        if gain > _WORTH_SAYING:
            notes.append(
                f"--overlap would hide traffic behind compute and take {gain:.1%} off the best plan."
            )
    return notes


def _per_stage_gain(problem: Problem, pool: Pool, best: Sequence[Found], first: Candidate) -> str:
    """Only layouts that memory holds back can gain, and those rank well already."""
    overhead_s, limit_bytes = problem.runtime.step_overhead_s, problem.job.memory_limit_bytes
    tried = [found.position for found in best if any(found.counts) or found.peak_bytes > 0.8 * limit_bytes]
    cutoff_s = (first.step_time_s - overhead_s) * (1 - _WORTH_SAYING)
    freed = pool.solve(
        np.array(tried[:_PER_STAGE_TRIED], dtype=np.int64), limit_bytes, cutoff_s, per_stage=True
    )
    if not freed:
        return "--recompute per-stage would gain nothing for the leading layouts."
    step_s = min(freed).step_s + overhead_s
    gain = 1 - step_s / first.step_time_s
    return f"--recompute per-stage would take at least {gain:.1%} off the step, to {step_s:.4g} s."


def nothing_fits(
    model: CostModel, space: Space, pool: Pool, least_bytes: Floats, rejections: Sequence[Rejection]
) -> list[str]:
    job = model.problem.job
    nearest = _leanest(pool, least_bytes, job.memory_limit_bytes)
    others = f", {counts_by_reason(rejections)}" if rejections else ""
    strategy = pool.price([nearest])[0].strategy
    notes = [
        f"Nothing fits in {job.memory_limit_bytes / GIB:.1f} GiB. Rejected: memory "
        f"{len(pool.layouts):,}{others}.",
        f"The nearest miss is {strategy.describe()}: it needs {nearest.peak_bytes / GIB:.2f} GiB, "
        f"{(nearest.peak_bytes - job.memory_limit_bytes) / GIB:.2f} GiB too much.",
    ]
    helps = [f"--memory-limit {ceil(nearest.peak_bytes / MIB)}MiB would fit it, if the device has that much"]
    if space.recompute not in ("auto", "per-stage", "full"):
        helps.append("allowing recompute (--recompute auto) frees memory")
    pinned = [axis for axis in ("tp", "cp", "ep", "pp", "dp", "micro_batch", "zero") if getattr(space, axis)]
    if pinned:
        helps.append(f"so may freeing {', '.join('--' + axis.replace('_', '-') for axis in pinned)}")
    return [*notes, f"What would help: {'; '.join(helps)}."]


def _leanest(pool: Pool, least_bytes: Floats, limit_bytes: int) -> Found:
    """Bisect on the limit, among the layouts that could need least."""
    positions = np.argsort(least_bytes, kind="stable")[:_NEAREST_TRIED]
    low, best = float(max(limit_bytes, least_bytes.min())), None
    trial = 1.25 * low
    while best is None or best.peak_bytes > low + MIB / 2:
        fitting = pool.solve(positions, trial)
        if fitting:
            best = min(fitting, key=lambda found: found.peak_bytes)
            positions = np.array([found.position for found in fitting])
        else:
            low = trial
        trial = 2 * low if best is None else (low + best.peak_bytes) / 2
        if trial == np.inf:
            raise InputError("No split of the layers suits the target. Try another --target or --pp.")
        if best is not None and not low < trial < best.peak_bytes:
            break
    return best


def left_out(model: CostModel, space: Space, rejections: Sequence[Rejection]) -> list[str]:
    """The axes that the profile or the target closes, and how to open them."""
    problem, notes = model.problem, []
    job, points = problem.job, [point for point in problem.curves.blocks if point.cost]
    if problem.profile.source != "estimated" and points:
        most_tp, most_ep = (max(getattr(point.setting, axis) for point in points) for axis in ("tp", "ep"))
        lacks = {
            f"tp above {most_tp} (--tp {2 * most_tp})": 2 * most_tp <= job.devices_per_node and not space.tp,
            "cp (--cp 2)": all(point.setting.cp == 1 for point in points)
            and job.devices > 1
            and not space.cp,
            f"ep above {most_ep} (--ep {2 * most_ep})": model.has_experts
            and 2 * most_ep <= job.devices
            and not space.ep,
            "selective recompute (selective_us and selective_bytes)": space.recompute in ("auto", "per-stage")
            and all(point.cost and point.cost.selective_us is None for point in points),
        }
        if missing := [what for what, lacking in lacks.items() if lacking]:
            notes.append(f"Left out, until `stagewise profile` measures them: {', '.join(missing)}.")
    pinned = {axis: getattr(space, axis) for axis in ("tp", "cp", "ep", "micro_batch")}
    for rejection in rejections:
        asked = any(getattr(rejection.layout, axis) in values for axis, values in pinned.items())
        if asked and rejection.reason == "unmeasured":
            notes.append(f"Left out: {rejection.detail}.")
            break
    if model.chain.layers > MOST_MIXED_LAYERS and (
        model.chain.layer_kinds > 1 or space.recompute == "per-stage"
    ):
        notes.append(
            f"Above {MOST_MIXED_LAYERS} layers, these splits are near the best, not proven to be it."
        )
    if not legality.can_interleave(job.target):
        notes.append(
            f"Interleaving, cp, overlap and ZeRO 2 and 3 are not known to work on {job.target}; see --target."
        )
    return notes
