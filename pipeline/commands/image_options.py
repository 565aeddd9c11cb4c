"""The options that describe a multimodal job's images."""

from typing import Annotated

from pipeline.commands.options import declared

ImageCount = Annotated[int | None, declared("images")]
ImageSize = Annotated[str | None, declared("image_size")]
ImageMinPixels = Annotated[int | None, declared("image_min_pixels")]
ImageMaxPixels = Annotated[int | None, declared("image_max_pixels")]
TrainVision = Annotated[bool | None, declared("train_vision")]
