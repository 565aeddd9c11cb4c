"""The rows of the table of operations, and the builder that shards them as Megatron does."""

from typing import Literal, NamedTuple

from pipeline.spec.kernels import Kernels
from pipeline.spec.profile import LinkOp, Sharding
from pipeline.spec.vision import Images

Part = Literal[
    "vision", "projector", "embedding", "attention_projections", "attention_core", "mlp", "router",
    "routed_experts", "shared_experts", "mtp_projection", "norm", "residual", "head", "recurrent", "indexer",
    "expert_projections",
]  # fmt: skip
Kind = Literal["matmul", "attention", "elementwise", "scan"]
Axis = Literal["tp", "cp", "ep", "etp"]
Split = Literal["column", "row", "replicated"]

FP32_BYTES = 4
_NORM_VECTORS = {"rmsnorm": 1, "layernorm": 2, "layernorm_no_bias": 1, "no_weights": 0}


class Work(NamedTuple):
    """What passes through a block, and how the block is sharded."""

    batch: int
    tokens: int
    """New tokens in each sequence, before context parallelism cuts it."""
    sharding: Sharding = Sharding()
    element_bytes: float = 2
    """The width of an activation."""
    kernels: Kernels = Kernels()
    images: Images | None = None
    cached_tokens: int = 0
    """Earlier tokens of each sequence, whose keys and values come from the cache (inference)."""


class Shape(NamedTuple):
    """Several products of an m x k matrix by a k x n one. For flash attention: queries, head size, keys."""

    products: float
    m: float
    k: int
    n: int


class Op(NamedTuple):
    """One operation, on one device. FLOPs count matrix products only, 2 for each multiply-add."""

    name: str
    part: Part
    kind: Kind
    moved_bytes: float
    """Activations read and written by the forward pass. Weights and the cache are counted apart."""
    backward_moved_bytes: float
    saved_bytes: float = 0
    """Kept for the backward pass. A tensor that two operations keep is counted once."""
    parameters: int = 0
    parameters_read: float = 0
    """In one pass: only the experts that are hit, and only the table's rows that are looked up."""
    flops: int = 0
    backward_flops: int = 0
    shape: Shape | None = None
    workspace_bytes: float = 0
    """Needed only while it runs, in the pass that needs more."""
    cache_elements: int = 0
    """The keys and values that inference keeps, for the whole batch."""
    cache_read_elements: int | None = None
    """Those that a step reads, where that is not all of them."""
    state_bytes: float = 0
    """The recurrent state that inference keeps for the whole batch, and reads and writes at each step."""
    in_model_flops: bool = True
    """False for arithmetic that a kernel adds to the model's own: it takes time, but is not in MFU."""

    @property
    def cache_elements_read(self) -> int:
        return self.cache_elements if self.cache_read_elements is None else self.cache_read_elements


class Transfer(NamedTuple):
    """A collective inside a block, among `ranks` ranks that lie `stride` apart."""

    name: str
    axis: Axis
    op: LinkOp
    ranks: int
    stride: int
    bytes: float
    """The whole buffer, as nccl-tests counts it."""
    forward: int
    backward: int
    """How many times each pass runs it."""
    concurrent: bool = False
    """The framework runs it beside compute even when overlap is off."""
    copies: int = 1
    """Of each token in it. Those bound for the same node may cross the network as one."""


def share(size: int, ranks: int) -> int:
    """The largest rank's share of `size`."""
    return -(-size // ranks)


class Table:
    """One block's operations and transfers, in the order of the forward pass."""

    def __init__(self, work: Work, rows: int) -> None:
        self.work = work
        self.rows = rows
        """The tokens that pass through this device's tp group."""
        self.local_rows = share(rows, work.sharding.tp) if work.sharding.sp else rows
        """Those on this device between tp regions: fewer with sequence parallelism."""
        self.operations: list[Op] = []
        self.transfers: list[Transfer] = []
        self.output_bytes: float = 0

    def elementwise(
        self, name: str, part: Part, moved: float, backward_moved: float, saved: float = 0
    ) -> None:
        """Sizes are in activations."""
        size = self.work.element_bytes
        self.operations.append(
            Op(name, part, "elementwise", moved * size, backward_moved * size, saved * size)
        )

    def norm(self, name: str, kind: str, width: int, rows: int | None = None, part: Part = "norm") -> None:
        """It keeps its input (unfused, two fp32 copies) and one statistic a row. No rank shards it."""
        rows = self.local_rows if rows is None else rows
        size = rows * width * self.work.element_bytes
        parameters = _NORM_VECTORS[kind] * width
        saved = (2 * rows * width * FP32_BYTES if self.work.kernels.eager else size) + rows * FP32_BYTES
        self.operations.append(
            Op(name, part, "elementwise", 2 * size, 3 * size, saved, parameters, parameters)
        )

    def residual(self, name: str, width: int, dropout: bool, part: Part = "residual") -> None:
        elements = self.local_rows * width
        mask = elements / self.work.element_bytes if dropout else 0
        backward = (5 if dropout else 3) * elements
        self.elementwise(name, part, 3 * elements + mask, backward + mask, mask)

    def linear(
        self,
        name: str,
        part: Part,
        k: int,
        n: int,
        split: Split,
        bias: bool = False,
        keeps_input: bool = True,
    ) -> None:
        """A k x n matrix, as this device holds it. The traffic is for `enter` and `leave` to add."""
        rows = self.local_rows if split == "replicated" else self.rows
        size = self.work.element_bytes
        # Megatron's column-parallel matrix keeps only its own tokens, and gathers the others again later.
        saved = (
            (rows if split == "row" or self.work.kernels.keeps_gathered else self.local_rows) * k * size
            if keeps_input
            else 0
        )
        moved, flops, parameters = rows * (k + n) * size, 2 * rows * k * n, k * n + n * bias
        workspace = moved + k * n * size
        self.operations.append(
            Op(name, part, "matmul", moved, 2 * moved, saved, parameters, parameters, flops, 2 * flops,
               Shape(1, rows, k, n), workspace)
        )  # fmt: skip

    def amend(self, **changes: float) -> None:
        """Change the newest operation."""
        self.operations[-1] = self.operations[-1]._replace(**changes)  # type: ignore[arg-type]

    def enter(self, name: str, width: int) -> None:
        """The traffic in front of a column-parallel matrix."""
        tp, size = self.work.sharding.tp, self.rows * width * self.work.element_bytes
        if self.work.sharding.sp:
            self.transfer(Transfer(name, "tp", "all_gather", tp, 1, size, 1, 0))
            self.transfer(Transfer(name, "tp", "all_gather", tp, 1, size, 0, 1, True))
            self.transfer(Transfer(name, "tp", "reduce_scatter", tp, 1, size, 0, 1, True))
        else:
            self.transfer(Transfer(name, "tp", "all_reduce", tp, 1, size, 0, 1, True))

    def leave(self, name: str, width: int) -> None:
        """The traffic behind a row-parallel matrix."""
        tp, size = self.work.sharding.tp, self.rows * width * self.work.element_bytes
        if self.work.sharding.sp:
            self.transfer(Transfer(name, "tp", "reduce_scatter", tp, 1, size, 1, 0))
            self.transfer(Transfer(name, "tp", "all_gather", tp, 1, size, 0, 1))
        else:
            self.transfer(Transfer(name, "tp", "all_reduce", tp, 1, size, 1, 0))

    def transfer(self, transfer: Transfer) -> None:
        if transfer.ranks > 1:
            self.transfers.append(transfer)
