"""Which keys a query reads, under each kind of causal mask."""

from typing import NamedTuple

from pipeline.spec.model import Layer, Model


class Mask(NamedTuple):
    """One run of keys. A layer of compressed attention has two: its window and its summaries."""

    limit: int | None = None
    """The most keys that a query reads."""
    ratio: int = 1
    """Tokens to a key."""
    chunked: bool = False
    picked: bool = False
    """An indexer picks the keys, so any of them may be needed later."""

    def half_pairs(self, length: int) -> int:
        """Twice the query-key pairs that it allows. The causal triangle counts as half of the square."""
        if self.limit is None:
            return length**2 // self.ratio
        if self.chunked:
            return squared_runs(length, self.limit)
        return (length**2 - max(0, length - self.limit * self.ratio) ** 2) // self.ratio

    def keys_read(self, length: int) -> int:
        """The most that any query reads, in a sequence of `length` tokens."""
        return min(length // self.ratio, self.limit or length)

    def keys_kept(self, length: int) -> int:
        return length // self.ratio if self.picked else self.keys_read(length)


def squared_runs(length: int, run: int) -> int:
    """The sum of the squared lengths of the runs that `length` is cut into; the last may be shorter."""
    whole, rest = divmod(length, run)
    return whole * run**2 + rest**2


def compression_ratio(model: Model, layer: Layer) -> int:
    """Tokens to a summary; 1 in a layer that makes none."""
    if model.compression is None:
        return 1
    ratios = {"compressed": model.compression.ratio, "compressed_sparse": model.compression.sparse_ratio}
    return ratios.get(layer.mixer, 1)


def layer_masks(model: Model, layer: Layer) -> tuple[Mask, ...]:
    top_k = model.indexer.top_k if model.indexer else None
    if layer.mixer in ("sparse", "shared_index"):
        return (Mask(top_k, picked=True),)
    window = Mask(layer.window, chunked=bool(model.window and model.window.chunked))
    if layer.mixer == "compressed":
        return window, Mask(None, compression_ratio(model, layer))
    if layer.mixer == "compressed_sparse":
        return window, Mask(top_k, compression_ratio(model, layer), picked=True)
    return (window,)
