"""A vision tower with its projector, and the images that a job feeds it."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from pipeline.spec.checks import check_fields, check_size
from pipeline.spec.errors import InputError
from pipeline.spec.profile import Block


@dataclass(frozen=True)
class Vision:
    layers: int
    hidden: int
    heads: int
    ffn_hidden: int
    patch: int
    """Pixels along a patch's side."""
    resize: Literal["kimi", "qwen", "gemma", "fixed"]
    """Whose rule turns an image's size into patches. `fixed` makes every image `image_size` square."""
    merge: int = 1
    """Patches along the side of one text token."""
    projector: Literal["merger", "pooled", "pooled_plain", "mlp", "shuffled"] = "merger"
    """merger: a norm and two matrices over merged patches. pooled: averaging, a norm and one matrix.
    pooled_plain: the same, but the norm has no weights. mlp: two matrices at the text width. shuffled: three
    matrices over merged patches, by way of `projector_hidden`."""
    image_size: int = 0
    min_pixels: int = 0
    max_pixels: int = 0
    """The default bounds on an image's area."""
    channels: int = 3
    frames: int = 1
    """A patch's depth in time; a still image is repeated to fill it."""
    positions: int = 0
    """Rows of the learned position table."""
    gated_mlp: bool = False
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    patch_bias: bool = True
    final_norm: bool = False
    class_token: bool = False
    """One more token beside the patches, and a norm in front of the first layer (CLIP)."""
    pooling_head: bool = False
    """Weights that pool an image into one vector (SigLIP). The text model never uses them."""
    window: int = 0
    """Pixels along the side of an attention window, in all layers but `full_layers`."""
    full_layers: tuple[int, ...] = ()
    extra_mergers: int = 0
    """Further projectors, each fed by an inner layer (DeepStack)."""
    projector_hidden: int = 0
    bias: bool = True
    """In the layers' matrices."""
    extra_norms: bool = False
    """A layer also norms its queries, keys and values, and the outputs of its two parts (Gemma 4)."""

    def __post_init__(self) -> None:
        check_fields(self, "vision.")
        if self.hidden % self.heads:
            raise InputError(f"The vision tower's {self.heads} heads do not divide its width, {self.hidden}.")
        if self.resize == "fixed":
            check_size("vision.image_size", self.image_size, least=self.patch * self.merge)

    def blocks(self, trained: bool) -> tuple[Block, ...]:
        """`vision_embedding` is the tower's weights outside its layers. The projector is always trained."""
        names = (
            "window_vision_layer" if self.window and index not in self.full_layers else "vision_layer"
            for index in range(self.layers)
        )
        runs = [("vision_embedding", 1), *((name, len(list(run))) for name, run in groupby(names))]
        tower = (Block(name, "vision_layer", count, frozen=not trained) for name, count in runs)
        return (*tower, Block("projector", "projector", 1))


@dataclass(frozen=True)
class Images:
    """The images in each sequence. Their tokens are part of the sequence length."""

    count: int = 1
    width: int = 1024
    height: int = 1024
    min_pixels: int | None = None
    max_pixels: int | None = None
    """None takes the model's own bound."""
    trained: bool = False
    """Whether the vision tower is trained or frozen."""

    def __post_init__(self) -> None:
        check_size("The number of images", self.count, least=0)
        check_size("The image width", self.width)
        check_size("The image height", self.height)
        for name, bound in (("least", self.min_pixels), ("greatest", self.max_pixels)):
            if bound is not None:
                check_size(f"The {name} image area", bound)
