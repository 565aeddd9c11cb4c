"""Choosing a deployment: what would fit, and the best layout and batch under latency targets."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from pipeline.analytic.inference import estimate_inference
from pipeline.analytic.inference_memory import Footprint
from pipeline.analytic.parameters import count_parameters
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


def remedies(estimate: InferenceEstimate) -> list[Remedy]:
    """For a deployment that does not fit: the least change of each kind after which it does."""
    deployment = estimate.deployment
    more_devices = [
        {"tp": tp, "pp": pp} for tp, pp in layouts(deployment) if tp * pp > deployment.tp * deployment.pp
    ]
    kinds: list[Sequence[dict[str, Any]]] = [
        [{"batch": estimate.max_batch}] if estimate.max_batch else [],
        more_devices,
        [{"bytes_per_param": width} for width in _NARROW_BYTES if width < deployment.bytes_per_param],
        [{"kv_bytes": width} for width in _NARROW_BYTES if width < deployment.kv_bytes],
    ]
    found = [remedy for kind in kinds if (remedy := next(_fitting(deployment, kind), None))]
    if found or deployment.batch == 1:
        return found
    alone = next(_fitting(deployment, [{"batch": 1, **layout} for layout in more_devices]), None)
    return [alone] if alone else []


def _fitting(deployment: Deployment, tries: Sequence[dict[str, Any]]) -> Iterator[Remedy]:
    parameters = count_parameters(deployment.model).total
    for changes in tries:
        changed = replace(deployment, **changes)
        # Most tries fail even with the weights spread perfectly, which is far quicker to see.
        holders = changed.devices if changed.shards_weights else changed.tp * changed.pp
        if parameters * changed.bytes_per_param > holders * deployment.memory_limit_bytes:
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
        least = estimate_inference(option, constants)
        if not least.fits:
            too_large += 1
        elif targets.missed_by(least):
            too_slow.append(least)
        else:
            best.append(_best_batch(least, constants, targets) if open_batch else least)
    return Sizing(best, too_slow, too_large)


def _best_batch(least: InferenceEstimate, constants: EngineConstants, targets: Targets) -> InferenceEstimate:
    """Latency rises with the batch, and so does throughput, but for a pipeline whose parts are unequal."""

    @cache
    def at(batch: int) -> InferenceEstimate:
        return estimate_inference(replace(least.deployment, batch=batch), constants)

    batches = range(1, least.max_batch + 1)
    most = bisect_left(batches, True, key=lambda batch: bool(targets.missed_by(at(batch))))
    even = most - most % least.deployment.pp
    return max(at(most), at(even or most), key=lambda estimate: estimate.tokens_per_s)


def batch_sweep(estimate: InferenceEstimate, constants: EngineConstants) -> list[InferenceEstimate]:
    """The same deployment at doubling batches, its own, and the largest that fits."""
    own = estimate.deployment.batch
    most = max(own, min(estimate.max_batch, _SWEPT_BATCH), 2)
    batches = sorted({own, most} | {2**power for power in range(most.bit_length())})
    return [estimate_inference(replace(estimate.deployment, batch=batch), constants) for batch in batches]
