"""What the cost model and the search return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.spec.budget import Budget
from pipeline.spec.problem import Problem, Space
from pipeline.spec.profile import Label
from pipeline.spec.strategy import Layout, Strategy

Term = Literal["forward", "backward", "recompute", "send", "gradient_sync", "optimizer", "unexplained"]


class Stage(NamedTuple):
    """One pipeline rank. The first four times are per micro-batch, the other two per step."""

    stage: int
    layers: int
    recompute_layers: int
    forward_s: float
    backward_s: float
    recompute_s: float
    send_s: float
    gradient_sync_s: float
    optimizer_s: float
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    recompute_bytes: int
    workspace_bytes: int

    @property
    def time_s(self) -> float:
        return self.forward_s + self.backward_s + self.recompute_s + self.send_s

    @property
    def memory_bytes(self) -> int:
        state = self.weight_bytes + self.gradient_bytes + self.optimizer_bytes
        return state + self.activation_bytes + self.recompute_bytes + self.workspace_bytes


@dataclass(frozen=True)
class Candidate:
    """A priced strategy. Step time is pipeline time plus gradient sync plus optimizer."""

    strategy: Strategy
    step_time_s: float
    pipeline_time_s: float
    bubble_s: float
    """The part of the pipeline time in which even the slowest stage waits."""
    gradient_sync_s: float
    optimizer_s: float
    peak_memory_bytes: int
    fits: bool
    tokens_per_device_s: float
    mfu: float | None
    label: Label
    """The weaker of the next two."""
    block_label: Label
    link_label: Label
    stages: Sequence[Stage]
    step_time_low_s: float
    step_time_high_s: float
    at_risk: bool
    """It fits, but by less than the error of the memory model."""
    rank: int = 1
    leaner: int = 0
    """0 for a layout's fastest split, then 1 to 4 for splits that need less and less memory."""
    pareto: bool = False
    tie: bool = False
    """Too close to the best candidate to be told apart from it."""
    recommended: bool = False
    """The one to launch: among the ties, it has memory to spare and the simplest launch."""


class Rejection(NamedTuple):
    """Why a point has no cost, or why a plan cannot run."""

    reason: str
    """A short code to group by, such as unmeasured, memory or batch."""
    detail: str


class RejectedLayout(NamedTuple):
    layout: Layout
    reason: str
    detail: str
    needed_bytes: int | None = None
    """For reason memory: no split of this layout needs less."""


class Contribution(NamedTuple):
    """One share of a step time. `block` is a block's name, or a link's as 'send_recv inter-node'."""

    block: str
    term: Term
    time_s: float


@dataclass(frozen=True)
class SearchResult:
    candidates: tuple[Candidate, ...]
    """Best first."""
    rejections: tuple[RejectedLayout, ...]
    notes: tuple[str, ...]
    """What was assumed or left out, and what would help."""
    search_seconds: float

    @property
    def recommended(self) -> Candidate | None:
        """A search of format 1 marks none, and its fastest stands in."""
        marked = (candidate for candidate in self.candidates if candidate.recommended)
        return next(marked, self.candidates[0] if self.candidates else None)


@dataclass(frozen=True)
class Search:
    """A search as it is stored: enough to explain it and to run it again."""

    search_id: str
    created_at: str
    """ISO 8601, in UTC."""
    author: str
    profile_id: str
    problem: Problem
    space: Space
    result: SearchResult
    cost_model_version: int
    options: Mapping[str, Any]
    """What the user gave, by option name."""
    cluster: str | None = None
    calibration: str | None = None
    name: str | None = None
    tags: Mapping[str, str] | None = None
    input_notes: tuple[str, ...] = ()
    """Those of the result's notes that are about its inputs, and so hold for a rerun too."""
    budget: Budget | None = None
