"""The options that narrow the axes of a search, wherever one is run."""

from typing import Annotated

from pipeline.commands.options import sizes_option

Tp = Annotated[str | None, sizes_option("Try only these tensor-parallel sizes.")]
Cp = Annotated[str | None, sizes_option("Try only these context-parallel sizes.")]
Ep = Annotated[str | None, sizes_option("Try only these expert-parallel sizes.")]
Etp = Annotated[str | None, sizes_option("Try only these tensor-parallel sizes for the experts.")]
Pp = Annotated[str | None, sizes_option("Try only these pipeline sizes.")]
Vpp = Annotated[str | None, sizes_option("Chunks per pipeline rank. Default: 1 to 6, and 8.")]
Dp = Annotated[str | None, sizes_option("Try only these data-parallel sizes.")]
MicroBatch = Annotated[str | None, sizes_option("Try only these micro-batch sizes.")]
Zero = Annotated[str | None, sizes_option("Try only these ZeRO stages.")]
