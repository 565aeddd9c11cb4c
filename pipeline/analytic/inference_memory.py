"""What each stage of a deployment holds: weights, the KV cache and the activations of its longest pass."""

from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from pipeline.analytic.inference_passes import Pass, forward_table, micro_batch, served_blocks
from pipeline.analytic.inference_weights import weight_width
from pipeline.analytic.parameters import count_parameters
from pipeline.analytic.table import share
from pipeline.spec.checks import MAX_SIZE
from pipeline.spec.inference import Deployment, StageMemory
from pipeline.spec.profile import Block
from pipeline.spec.serving import POOL_SHARE

_PAGE_TOKENS = 16


class _Needs(NamedTuple):
    """Of a block or a stage, on one device. The last two are for one sequence."""

    weight_bytes: float
    cache_bytes: float
    activation_bytes: float


class Footprint:
    """A deployment's memory as a function of its batch."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        longest = deployment.seq_len if deployment.kv_cache else deployment.total_len - 1
        self._stages = _stages(deployment, deployment.total_len, longest)

    def stages(self, batch: int) -> tuple[StageMemory, ...]:
        return tuple(self._memory(layers, needs, batch) for layers, needs in self._stages)

    def max_batch(self) -> int:
        distinct = set(self._stages)

        def fullest_bytes(batch: int) -> int:
            return max(self._memory(layers, needs, batch).total_bytes for layers, needs in distinct)

        return bisect_right(range(1, MAX_SIZE + 1), self.deployment.memory_limit_bytes, key=fullest_bytes)

    def max_tokens(self) -> int:
        """What the cache can hold beside the weights and one sequence's activations."""
        deployment = self.deployment
        if not deployment.kv_cache:
            return self.max_batch() * deployment.total_len
        sequences = min(
            (deployment.memory_limit_bytes - needs.weight_bytes - needs.activation_bytes) / needs.cache_bytes
            for _, needs in self._stages
            if needs.cache_bytes  # A hybrid model's stage may hold only MLPs.
        )
        return max(0, int(sequences * deployment.total_len)) * deployment.attention_dp

    def _memory(self, layers: int, needs: _Needs, batch: int) -> StageMemory:
        activation_bytes = needs.activation_bytes * micro_batch(self.deployment, batch)
        cache_bytes = needs.cache_bytes * share(batch, self.deployment.attention_dp)
        return StageMemory(layers, ceil(needs.weight_bytes), ceil(cache_bytes), ceil(activation_bytes))


class CachePool:
    """The paged cache of one attention rank under continuous batching: what the weights and a step leave."""

    def __init__(self, deployment: Deployment, step_tokens: int) -> None:
        self._stages = _stages(
            deployment, share(deployment.total_len, _PAGE_TOKENS) * _PAGE_TOKENS, step_tokens
        )
        pools = [
            (
                max(0, deployment.memory_limit_bytes - needs.weight_bytes - needs.activation_bytes)
                * POOL_SHARE,
                needs,
            )
            for _, needs in self._stages
        ]
        self.size_bytes = int(min(size for size, _ in pools))
        self.sequences = int(
            min(size / needs.cache_bytes if needs.cache_bytes else size for size, needs in pools)
        )
        """At their full length, so that none is ever evicted."""

    def stages(self, sequences: int) -> tuple[StageMemory, ...]:
        return tuple(
            StageMemory(
                layers,
                ceil(needs.weight_bytes),
                ceil(needs.cache_bytes * sequences),
                ceil(needs.activation_bytes),
            )
            for layers, needs in self._stages
        )


def mean_weight_bytes(deployment: Deployment) -> float:
    """For each parameter of the model, with scales and the modules that stay wide."""
    if deployment.quantization is None:
        return float(deployment.bytes_per_param)
    whole = replace(deployment, tp=1, pp=1, ep=1, attention_dp=1, sp=False, zero=0)
    ((_, needs),) = _stages(whole, 2, 1)
    return needs.weight_bytes / count_parameters(deployment.model).total


def _stages(deployment: Deployment, cached_tokens: int, pass_tokens: int) -> list[tuple[int, _Needs]]:
    blocks = {
        block.name: _block_needs(deployment, block, cached_tokens, pass_tokens)
        for block in served_blocks(deployment.model)
    }
    return [
        (len(layers), _stage_needs(deployment, stage, layers, blocks))
        for stage, layers in enumerate(_split_layers(deployment))
    ]


def _split_layers(deployment: Deployment) -> list[tuple[str, ...]]:
    """As evenly as the count allows."""
    names, pp = deployment.model.layer_names, deployment.pp
    return [names[len(names) * stage // pp : len(names) * (stage + 1) // pp] for stage in range(pp)]


def _block_needs(deployment: Deployment, block: Block, cached_tokens: int, pass_tokens: int) -> _Needs:
    last = forward_table(deployment, block, 1, Pass(1, cached_tokens - 1)).operations
    operations = forward_table(deployment, block, 1, Pass(pass_tokens, 0)).operations
    # Nothing is kept for a backward pass: one operation's input and output live beside those of its norm.
    live_bytes = sum(
        max((op.moved_bytes for op in operations if (op.part == "norm") == is_norm), default=0)
        for is_norm in (True, False)
    )
    return _Needs(
        sum(op.parameters * weight_width(deployment, op) for op in last),
        sum(op.cache_elements * deployment.kv_bytes + op.state_bytes for op in last) * deployment.kv_cache,
        live_bytes,
    )


def _stage_needs(
    deployment: Deployment, stage: int, layers: tuple[str, ...], blocks: dict[str, _Needs]
) -> _Needs:
    names = Counter(layers)
    names.update(["embedding"] * (stage == 0) + ["final_norm", "head"] * (stage == deployment.pp - 1))
    weight_bytes = sum(count * blocks[name].weight_bytes for name, count in names.items())
    if stage == 0:
        weight_bytes += _first_stage_parameters(deployment) * deployment.bytes_per_param
    if deployment.shards_weights:
        weight_bytes = weight_bytes / deployment.dp + max(blocks[name].weight_bytes for name in names)
    return _Needs(
        weight_bytes,
        sum(count * blocks[name].cache_bytes for name, count in names.items()),
        max(blocks[name].activation_bytes for name in names),
    )


def _first_stage_parameters(deployment: Deployment) -> float:
    """A vision tower is loaded even for text, and a tied head on the same stage needs no table of its own."""
    model = deployment.model
    parts = count_parameters(model).by_part
    tower = (parts.get("vision", 0) + parts.get("projector", 0)) / deployment.tp
    if not model.tied_embeddings or deployment.pp > 1:
        return tower
    lookup = forward_table(deployment, served_blocks(model)[0], 1, Pass(1, 0)).operations[0]
    return tower - lookup.parameters
