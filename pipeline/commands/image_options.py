"""The options that describe a multimodal job's images."""

from typing import Annotated

import typer

ImageCount = Annotated[
    int | None, typer.Option("--images", help="Images in each sequence, for a model with a vision tower.")
]
ImageSize = Annotated[
    str | None, typer.Option("--image-size", metavar="WxH", help="In pixels. Default: 1024x1024.")
]
ImageMinPixels = Annotated[
    int | None,
    typer.Option("--image-min-pixels", help="Smaller images are scaled up. Default: the model's bound."),
]
ImageMaxPixels = Annotated[
    int | None,
    typer.Option("--image-max-pixels", help="Larger images are scaled down. Default: the model's bound."),
]
TrainVision = Annotated[
    bool | None,
    typer.Option("--train-vision/--freeze-vision", help="Whether the tower is trained. Default: frozen."),
]
