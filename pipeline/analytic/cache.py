"""What inference keeps of a sequence in one layer, read from the table of operations."""

from typing import NamedTuple

from pipeline.analytic.operations import add_layer
from pipeline.analytic.table import Table, Work
from pipeline.spec.model import Layer, Model
from pipeline.spec.profile import Sharding


class Cache(NamedTuple):
    """Of one sequence, on one device."""

    elements: int
    """Keys, values, latents and summaries. Their width in bytes is the cache's dtype."""
    read_elements: int
    """Those that the next token reads."""
    state_bytes: float
    """A recurrent state, which does not grow. Each token reads and writes it."""


def layer_cache(model: Model, layer: Layer, tokens: int, tp: int = 1) -> Cache:
    table = Table(Work(1, 1, Sharding(tp=tp, etp=tp), cached_tokens=tokens - 1), 1)
    add_layer(table, model, layer)
    return Cache(
        sum(op.cache_elements for op in table.operations),
        sum(op.cache_elements_read for op in table.operations),
        sum(op.state_bytes for op in table.operations),
    )
