"""What a framework's module provides. `tests/frameworks/test_contract.py` holds every one to it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Model
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.recipe import Training
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import Target

Environment = dict[str, str | None]
"""None is a variable that must not be set."""


class SplitRule(NamedTuple):
    """The splits that a target can be told."""

    form: Literal["any", "first_last", "even"]
    least_first: int = 1
    least_last: int = 1
    recomputes_all_or_none: bool = False

    def least_layers(self, chunks: int) -> list[int]:
        """Per chunk. The search leaves no chunk empty but the two that hold the embedding and the head."""
        return [1] if chunks == 1 else [self.least_first, *[1] * (chunks - 2), self.least_last]


class ConfigFile(NamedTuple):
    name: str
    text: str
    command: str
    """What follows torchrun's own options. {path} and {module} stand for the file."""


class Framework:
    """What a framework does unless told otherwise. This is enough to price its measured runs."""

    name: ClassVar[str] = "unknown"
    """Also the name of its table in the shipped constants."""
    names: ClassVar[str] = "unknown"
    """A pattern for the whole of each name that means this very framework."""
    relatives: ClassVar[str | None] = None
    """A pattern for part of the name of a fork or a wrapper, which is priced alike but launched otherwise."""
    versions: ClassVar[str | None] = None
    """A pattern for 'NAME VERSION', where an old version of another name means this framework."""
    kernels: ClassVar[Kernels] = Kernels()
    fused_kernels: ClassVar[bool] = False
    """It runs Transformer Engine's layers. Any other takes the constants' `unfused` factors."""
    grad_dtype: ClassVar[str] = "fp32"
    """Beside bf16 weights. Those of fp16 and fp32 weights are of their own type."""
    optimizer: ClassVar[str] = "adam"
    copies_gradients: ClassVar[bool] = True
    """Its plain optimizer keeps an fp32 copy of 16-bit gradients."""
    zero: ClassVar[int] = 0
    overlap: ClassVar[bool] = False
    """For a measured run that does not state them."""
    master_weights: ClassVar[bool] = True
    """Its optimizer works on fp32 weights, even where the model computes in 16 bits."""
    sp: ClassVar[bool] = False
    whole_experts: ClassVar[bool] = False
    """Beside ep, its etp is 1 unless stated, and not tp."""
    casts_weights_briefly: ClassVar[bool] = False
    """It keeps no low-precision copy of the weights."""
    older_attention: ClassVar[bool] = False
    """Its flash attention predates Hopper, and leaves that generation's new instructions unused."""
    dropout: ClassVar[bool] = False
    """Its GPT-style models train with dropout."""
    balances: ClassVar[Literal["layers", "flops"]] = "layers"
    """What it evens out over pipeline stages."""
    replicas_wait: ClassVar[bool] = False
    """Its runs are known to lose time to stragglers beyond what a measured profile predicts."""
    reported_stage: ClassVar[int | None] = None
    """The only pipeline stage whose memory it logs; None if it logs them all."""
    runtime: ClassVar[Mapping[str, float]] = MappingProxyType({})
    """Fields of `Runtime`, such as the bytes of state, in which it differs from the defaults."""


class Launchable(Framework, ABC):
    """A framework that plans can be made for, at one version.

    Each method that ends in `rejections` yields why this version would not launch a plan. The rules
    that hold under any framework are in `search/legality.py`.
    """

    target_name: ClassVar[str]
    usage: ClassVar[str]
    """How `--target` spells it."""
    has_dp_shard: ClassVar[bool] = False
    searches_dp_shard: ClassVar[bool] = True
    """False where no measured run backs its price, so that it is tried only when pinned."""
    has_qlora: ClassVar[bool] = False
    usual_memory_limit_bytes: ClassVar[int | None] = None
    """For a profile whose device is unknown."""

    def __init__(self, version: str) -> None:
        self.target = Target(self.target_name, version)

    def __str__(self) -> str:
        return str(self.target)

    @classmethod
    @abstractmethod
    def read_version(cls, text: str | None) -> str:
        """None means the newest. Raises InputError for what is no version of this framework."""

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        """The version to plan for, from a profile's label; None if the label does not tell."""
        return None

    @property
    def loss_fusion(self) -> str:
        """The implementation of a fused loss where none is stated: te (in place) or native."""
        return "te"

    def usual_training(self, stated: Training) -> dict[str, Any]:
        """Fields of Training that a plan has unless stated, where the framework's measured runs differ."""
        return {}

    def can_overlap_tp(self, problem: Problem) -> bool:
        """If not, a plan's `overlap` leaves tensor-parallel traffic out."""
        return True

    def can_recompute(self, strategy: Strategy) -> bool:
        """Whether it can be told this recompute of some layers, where a search tries only all or none."""
        return False

    @property
    def can_interleave(self) -> bool:
        return True

    @property
    def schedules(self) -> tuple[str, ...]:
        """The pipeline schedules that it runs beside 1F1B, from `spec/schedule.py`."""
        return ()

    @property
    def defers_weight_gradients(self) -> bool:
        """If not, it runs a backward pass whole even where its schedule has room for the two parts."""
        return True

    def schedule_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        """Its own rules for one of its `schedules`."""
        return iter(())

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        """The rules that need only tp, sp, cp, ep and etp."""
        return iter(())

    def grid_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        """The rules on pp, dp and the micro-batch."""
        return iter(())

    def zero_rejections(self, pp: int, zero: int, overlap: bool) -> Iterator[str]:
        return iter(())

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        """The rules that join the other axes, and the way the job trains."""
        return iter(())

    def recompute_rejection(self, problem: Problem, layout: Layout) -> str | None:
        """Why whole layers cannot be recomputed under this layout; None if they can."""
        return None

    def unsearchable(self, problem: Problem, layout: Layout) -> str | None:
        """Why the layout launches with only some of the splits that `split_rule` allows; None for most."""
        return None

    def advice_against(self, problem: Problem, layout: Layout) -> str | None:
        """Why a layout that does launch is better left out of a search; None for most."""
        return None

    @abstractmethod
    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        """The splits that the search may try."""

    @abstractmethod
    def can_split(self, problem: Problem, strategy: Strategy) -> bool:
        """Whether it can be told this very split. True of every split that `split_rule` allows."""

    @abstractmethod
    def flags(self, problem: Problem, strategy: Strategy) -> list[str]:
        """The words that every rank is given."""

    def config_file(self, problem: Problem, strategy: Strategy) -> ConfigFile | None:
        """For a framework that is told by a file, and not by flags alone."""
        return None

    @property
    def has_per_stage_launcher(self) -> bool:
        """Whether each pipeline stage can be given its own recompute count."""
        return False

    def environment(self, problem: Problem, layout: Layout) -> Environment:
        return {}

    def version_notes(self) -> Iterator[str]:
        """For a version that is newer than the rules."""
        return iter(())

    def model_notes(self, shape: Model | None) -> Iterator[str]:
        """For a model that it does not have as it is priced."""
        return iter(())

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        """What the user must still do, since no flag does it."""
        return iter(())
