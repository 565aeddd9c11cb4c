"""How many patches and text tokens an image becomes, by each family's own resizing rule."""

import math
from typing import NamedTuple

from pipeline.spec.errors import InputError
from pipeline.spec.vision import Images, Vision

_MAX_ASPECT, _CUT_ASPECT = 200, 180
_KIMI_MAX_PATCHES, _KIMI_MAX_SIDE_PATCHES = 16384, 512


class PatchGrid(NamedTuple):
    rows: int
    columns: int
    tokens: int
    """What the text model sees of the image."""

    @property
    def patches(self) -> int:
        return self.rows * self.columns


def patch_grid(vision: Vision, images: Images) -> PatchGrid:
    least, most = pixel_bounds(vision, images)
    if vision.resize == "fixed":
        rows = columns = vision.image_size // vision.patch
    elif vision.resize == "kimi":
        columns, rows = _kimi_sides(vision, *_kimi_clamp(vision, images, least, most))
    elif vision.resize == "gemma":
        columns, rows = _gemma_sides(vision, images, most)
    else:
        columns, rows = _qwen_sides(vision, images, least, most)
    return PatchGrid(rows, columns, (rows // vision.merge) * (columns // vision.merge))


def pixel_bounds(vision: Vision, images: Images) -> tuple[int, int]:
    """The least and greatest area. A default gives way to a bound that the user chose."""
    most = images.max_pixels or max(vision.max_pixels or images.width * images.height, images.min_pixels or 0)
    least = images.min_pixels or min(vision.min_pixels, most)
    if least > most:
        raise InputError(f"The least image area ({least:,} pixels) is above the greatest ({most:,}).")
    return least, most


def _kimi_clamp(vision: Vision, images: Images, least: int, most: int) -> tuple[int, int]:
    """What MindSpeed-MM's data loader does before the model's processor sees the image."""
    width, height = images.width, images.height
    if width * height > most:
        width, height = _scaled(width, height, math.sqrt(most / (width * height)))
    if width * height < least:
        width, height = _scaled(width, height, math.sqrt(least / (width * height)))
    side = vision.patch * vision.merge
    width, height = max(width, side), max(height, side)
    if width > _MAX_ASPECT * height:
        width = _CUT_ASPECT * height
    if height > _MAX_ASPECT * width:
        height = _CUT_ASPECT * width
    return width, height


def _scaled(width: int, height: int, scale: float) -> tuple[int, int]:
    # A very thin image keeps one pixel, where truncation alone would leave none.
    return max(1, int(width * scale)), max(1, int(height * scale))


def _kimi_sides(vision: Vision, width: int, height: int) -> tuple[int, int]:
    patch, longest = vision.patch, _KIMI_MAX_SIDE_PATCHES * vision.patch
    patches = max(1, width // patch) * max(1, height // patch)
    scale = min(1.0, math.sqrt(_KIMI_MAX_PATCHES / patches), longest / width, longest / height)
    columns, rows = (
        vision.merge * math.ceil(min(side, longest) / (patch * vision.merge))
        for side in _scaled(width, height, scale)
    )
    return columns, rows


def _gemma_sides(vision: Vision, images: Images, area: int) -> tuple[int, int]:
    """Gemma 4 scales every image, up or down, to the same area, and cuts each side to whole tokens."""
    token = vision.patch * vision.merge
    scale, most = math.sqrt(area / (images.width * images.height)), max(1, area // token**2)
    columns, rows = (min(most, max(1, int(side * scale / token))) for side in (images.width, images.height))
    return vision.merge * columns, vision.merge * rows


def _qwen_sides(vision: Vision, images: Images, least: int, most: int) -> tuple[int, int]:
    """Qwen-VL rounds each side to whole tokens, then scales the area into its bounds."""
    sides, token = (images.width, images.height), vision.patch * vision.merge
    if max(sides) > _MAX_ASPECT * min(sides):
        raise InputError(
            f"This model's processor refuses a {images.width}x{images.height} image: "
            f"one side may be at most {_MAX_ASPECT} times the other."
        )
    tokens = [round(side / token) for side in sides]
    area = math.prod(tokens) * token**2
    if area > most:
        shrink = math.sqrt(math.prod(sides) / most)
        tokens = [math.floor(side / shrink / token) for side in sides]
    elif area < least:
        grow = math.sqrt(least / math.prod(sides))
        tokens = [math.ceil(side * grow / token) for side in sides]
    return vision.merge * max(1, tokens[0]), vision.merge * max(1, tokens[1])


def image_notes(vision: Vision | None, images: Images | None, seq_len: int) -> list[str]:
    """What a result must say about its images: how many, frozen or trained, and whether they fit."""
    if vision is None:
        return []
    if images is None or not images.count:
        return ["The vision tower is left out, since there are no images. Add some with --images."]
    grid = patch_grid(vision, images)
    notes = [
        f"Each sequence has {images.count} image(s) of {images.width}x{images.height}, each {grid.patches:,} "
        f"patches and {grid.tokens:,} tokens. The vision tower is "
        + ("trained." if images.trained else "frozen (--train-vision trains it); the projector is trained.")
    ]
    if images.count * grid.tokens > seq_len:
        notes.append(
            f"Warning: the images take {images.count * grid.tokens:,} tokens, which exceeds the sequence "
            f"length of {seq_len:,}. They are counted in full, but a real run would cut them off or fail."
        )
    return notes
