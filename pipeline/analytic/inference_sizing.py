"""Choosing a deployment: what would fit, and the best layout and batch under latency targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from pipeline.analytic.inference import estimate_inference, static_latencies_s
from pipeline.analytic.inference_memory import Footprint
from pipeline.analytic.inference_weights import least_weight_bytes
from pipeline.analytic.shardings import tp_sizes
from pipeline.spec.inference import Deployment, EngineConstants, InferenceEstimate, Targets

_PP_SIZES = (*range(1, 9), 12, 16, 24, 32, 48, 64)
_NARROW_BYTES = (2, 1, 0.5)
_SWEPT_BATCH = 1024


class Remedy(NamedTuple):
    changes: dict[str, Any]
    """Fields of the deployment, by name."""
    peak_memory_bytes: int


class Sizing(NamedTuple):
    best: list[InferenceEstimate]
    """For each layout that can meet the targets, its batch with the most throughput."""
    too_slow: list[InferenceEstimate]
    """For each layout that fits but cannot, its least batch."""
    too_large: int
    """How many layouts cannot hold their least batch."""


def layouts(deployment: Deployment) -> list[tuple[int, int]]:
    """Each (tp, pp) worth trying, fewest devices first. No tp group leaves a node part full."""
    model, per_node = deployment.model, deployment.device.devices_per_node
    sizes = [tp for tp in tp_sizes(model) if per_node % tp == 0 or tp % per_node == 0]
    pairs = [(tp, pp) for tp in sizes for pp in _PP_SIZES if pp <= model.layers]
    return sorted(pairs, key=lambda pair: (pair[0] * pair[1], pair[0] > per_node, pair[1]))


def smallest_tp(deployment: Deployment) -> int | None:
    """The least tp that holds this batch without attention dp."""
    plain = replace(deployment, sp=False, ep=1, attention_dp=1)
    tries = [{"tp": tp} for tp in tp_sizes(plain.model)]
    return next((remedy.changes["tp"] for remedy in _fitting(plain, tries)), None)


def _layout_changes(deployment: Deployment, tp: int, pp: int) -> dict[str, Any]:
    """Where the experts are dealt out to the devices of a stage, they stay so."""
    is_spread = deployment.ep > 1 and deployment.tp != tp
    return {"tp": tp, "pp": pp, **({"ep": tp * deployment.attention_dp} if is_spread else {})}


def remedies(estimate: InferenceEstimate) -> list[Remedy]:
    """For a deployment that does not fit: the least change of each kind after which it does."""
    deployment = estimate.deployment
    more_devices = [
        _layout_changes(deployment, tp, pp)
        for tp, pp in layouts(deployment)
        if tp * pp > deployment.tp * deployment.pp
    ]
    kinds: list[Sequence[dict[str, Any]]] = [
        [{"batch": estimate.max_batch}] if estimate.max_batch else [],
        more_devices,
        [
            {"bytes_per_param": width}
            for width in _NARROW_BYTES
            if width < deployment.bytes_per_param and not deployment.quantization
        ],
        [{"kv_bytes": width} for width in _NARROW_BYTES if width < deployment.kv_bytes],
    ]
    found = [remedy for kind in kinds if (remedy := next(_fitting(deployment, kind), None))]
    if found or deployment.batch == 1:
        return found
    alone = next(_fitting(deployment, [{"batch": 1, **layout} for layout in more_devices]), None)
    return [alone] if alone else []


def _may_fit(deployment: Deployment) -> bool:
    """Most layouts that do not fit fail even with the weights spread perfectly, which is quick to see."""
    holders = deployment.devices if deployment.shards_weights else deployment.replica_devices
    return least_weight_bytes(deployment) <= holders * deployment.memory_limit_bytes


def _fitting(deployment: Deployment, tries: Sequence[dict[str, Any]]) -> Iterator[Remedy]:
    for changes in tries:
        changed = replace(deployment, **changes)
        experts = changed.model.experts
        if not _may_fit(changed) or (experts and changed.ep > experts.count):
            continue
        peak_bytes = max(stage.total_bytes for stage in Footprint(changed).stages(changed.batch))
        if peak_bytes <= deployment.memory_limit_bytes:
            yield Remedy(changes, peak_bytes)


def size_deployments(
    options: Sequence[Deployment], constants: EngineConstants, targets: Targets, open_batch: bool
) -> Sizing:
    """`options` are the layouts, each at its least batch. With `open_batch` that may be raised."""
    best, too_slow, too_large = [], [], 0
    for option in options:
        least = estimate_inference(option, constants) if _may_fit(option) else None
        if least is None or not least.fits:
            too_large += 1
        elif targets.missed_by(least.latencies_s):
            too_slow.append(least)
        else:
            best.append(_best_batch(least, constants, targets) if open_batch else least)
    return Sizing(best, too_slow, too_large)


def _best_batch(least: InferenceEstimate, constants: EngineConstants, targets: Targets) -> InferenceEstimate:
    """Latency rises with the batch, and so does throughput, but for a pipeline whose parts are unequal."""

    deployment = least.deployment

    @cache
    def latencies_s(batch: int) -> tuple[float, float, float]:
        return static_latencies_s(replace(deployment, batch=batch), constants)

    def excess(batch: int) -> float:
        pairs = zip(latencies_s(batch), targets, strict=True)
        return max((time_s * 1e3 / target_ms - 1 for time_s, target_ms in pairs if target_ms), default=0)

    most = _last_within(excess, least.max_batch)
    even = most - most % (deployment.pp * deployment.attention_dp)
    best = max(most, even or most, key=lambda batch: batch / latencies_s(batch)[-1])
    return estimate_inference(replace(deployment, batch=best), constants)


def _last_within(excess: Callable[[int], float], most: int) -> int:
    """The last count from 1 to `most` whose excess is not above 0. The excess rises, and nearly in a line."""
    low, high, tries = 1, most, 0
    if excess(high) <= 0:
        return high
    while high - low > 1:
        tries += 1
        # Where the line misleads, halving takes over.
        way = excess(low) / (excess(low) - excess(high)) if tries <= 6 else 0.5
        guess = min(max(low + round(way * (high - low)), low + 1), high - 1)
        low, high = (guess, high) if excess(guess) <= 0 else (low, guess)
    return low


def batch_sweep(estimate: InferenceEstimate, constants: EngineConstants) -> list[InferenceEstimate]:
    """The same deployment at doubling batches, its own, and the largest that fits."""
    own = estimate.deployment.batch
    most = max(own, min(estimate.max_batch, _SWEPT_BATCH), 2)
    batches = sorted({own, most} | {2**power for power in range(most.bit_length())})
    return [estimate_inference(replace(estimate.deployment, batch=batch), constants) for batch in batches]
