"""What is trained and how. Options, a job file, a script, a log and a row of a runs file each state one."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pipeline.spec.checks import parse_length
from pipeline.spec.model import Model
from pipeline.spec.option import PLANNING, Option
from pipeline.spec.precision import GRAD_BYTES, MOMENT_BYTES, PRECISIONS
from pipeline.spec.target import Target
from pipeline.spec.vision import Images

Value = TypeVar("Value")


LORA_OPTIONS = ("lora_rank", "lora_targets", "qlora")
"""A profile is of full training, and `planning/finetuning.py` applies these to it."""


class Limit(NamedTuple):
    """The values of one axis that a script's way of training leaves open."""

    axis: str
    """A field of Layout; `recompute`, which is then ruled out for whole layers; or `batch_unit`, the
    sequences that a global batch must be a multiple of."""
    allowed: tuple[int | str, ...]
    cause: str


@dataclass(frozen=True, kw_only=True)
class Training:
    """The user's choices, which no search changes. None means not stated.

    A field with an Option is also an option of `search` and `simulate`, and a key of the job file. A field of
    the same name in `RunSetup` is read from measured runs.
    """

    dtype: Annotated[str | None, Option("The weights' type.", "bf16|fp16|fp32", commands=PLANNING)] = None
    attention: Annotated[str | None, Option("The attention kernel.", "flash|unfused", commands=PLANNING)] = (
        None
    )
    fused_cross_entropy: Annotated[
        bool | None, Option("Estimate the loss as fused. Default: not.", commands=PLANNING)
    ] = None
    precision: Annotated[
        str | None,
        Option(
            "Of the matrix products: bf16 (the default), fp8 (the device's usual recipe), fp8-current, "
            "fp8-delayed, fp8-block, mxfp8 or nvfp4.",
            "RECIPE",
            commands=PLANNING,
            choices=PRECISIONS,
        ),
    ] = None
    grad_dtype: Annotated[
        str | None,
        Option(
            "The gradients' type. Default: the framework's.",
            "fp32|bf16",
            commands=PLANNING,
            choices=tuple(GRAD_BYTES),
        ),
    ] = None
    optimizer: Annotated[
        str | None,
        Option(
            "adam (the default), adam-bf16 (16-bit moments), adam-8bit or muon.",
            "NAME",
            commands=PLANNING,
            choices=tuple(MOMENT_BYTES),
        ),
    ] = None
    cuda_graphs: Annotated[
        str | None,
        Option("What replays a CUDA graph. Default: none.", "none|partial|full", commands=PLANNING),
    ] = None
    """`partial` may name Megatron's scopes, as partial:attn+moe_router."""
    compile: Annotated[
        bool | None,
        Option("Fuse the layers with torch.compile, in torchtitan or DeepSpeed.", commands=PLANNING),
    ] = None
    lora_rank: Annotated[
        int | None, Option("Train LoRA adapters of this rank on frozen weights.", commands=PLANNING)
    ] = None
    lora_targets: Annotated[
        str | None,
        Option("The adapted matrices: qkv, all-linear (the default), or a list.", "NAMES", commands=PLANNING),
    ] = None
    qlora: Annotated[bool | None, Option("Hold LoRA's frozen layers in 4 bits.", commands=PLANNING)] = None
    packed_mean_len: Annotated[
        int | None,
        Option(
            "Attention stays within packed documents of this mean length.",
            "N",
            commands=PLANNING,
            read=parse_length,
        ),
    ] = None
    fp8_param_gather: bool | None = None
    """The layers' weights are held and gathered in low precision, with no 16-bit copy."""
    fp8_attention: bool | None = None
    grouped_gemm: bool | None = None
    padded_experts: bool | None = None
    """Each expert drops or pads its tokens to a fixed capacity."""
    cross_entropy_fusion_impl: str | None = None
    """As Megatron names it: te, or native."""
    cp_type: str | None = None
    """ring or all_to_all."""
    transformer_engine: bool | None = None
    """False for Megatron's own layers, which lack many of its features."""
    limits: tuple[Limit, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe(Training):
    """It is partial until `planning.defaults` has filled it."""

    model: Model | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    images: Images | None = None
    imbalance: float | None = None
    """The busiest expert rank's tokens over the mean."""
    target: Target | None = None
    """What the plan must launch on."""
    framework: str | None = None
    """What a measured run ran on, which need not be a target. It outranks the target for the constants."""
    framework_version: str | None = None

    def over(self, base: "Recipe") -> Self:
        """With `base` wherever this one is silent."""
        silent = [field.name for field in fields(self) if getattr(self, field.name) is None]
        if self.fused_cross_entropy is not None and self.cross_entropy_fusion_impl is None:
            silent.remove("cross_entropy_fusion_impl")  # The two are one choice.
        return replace(self, **{name: getattr(base, name) for name in silent})


def training_of(source: object) -> dict[str, Any]:
    """The fields of Training that `source` has, by name."""
    return {
        field.name: getattr(source, field.name) for field in fields(Training) if hasattr(source, field.name)
    }


class Assumed(dict[str, str]):
    """By name, what stood in for a value that was not stated."""

    def fill(self, name: str, stated: Value | None, default: Value, rule: str | None = None) -> Value:
        """`rule` describes a default that differs from job to job."""
        if stated is not None:
            return stated
        self[name] = rule or str(int(default) if isinstance(default, bool) else default)
        return default
