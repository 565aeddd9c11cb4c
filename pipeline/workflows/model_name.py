"""Names a model after its shape, where its source, such as a launch script, gives it no name."""

import re
from math import isclose

from pipeline.analytic.parameters import count_parameters
from pipeline.spec.model import Model
from pipeline.workflows.catalog import list_models

_TOLERANCE = 0.005
"""Of the parameters. It allows for a padded vocabulary, biases and the like."""


def name_by_shape(model: Model, context: str) -> str:
    """The preset that it equals, else as dense-32x4096-7.5b. Of equal presets, one that `context` names."""
    twins = [preset.name for preset in list_models() if _is_twin(model, preset)]
    if twins:
        text = _plain(context)
        named = [name for name in twins if _plain(name) in text]
        return max(named, key=len) if named else min(twins, key=len)
    total = count_parameters(model).total
    size = f"{total / 1e9:.1f}b" if total >= 1e9 else f"{total / 1e6:.3g}m"
    return f"{'moe' if model.experts else 'dense'}-{model.layers}x{model.hidden}-{size}"


def _is_twin(model: Model, preset: Model) -> bool:
    if any(
        getattr(model, part) != getattr(preset, part)
        for part in ("layers", "hidden", "heads", "kv_heads", "mixers")
    ):
        return False
    ours, theirs = count_parameters(model), count_parameters(preset)
    return isclose(ours.total, theirs.total, rel_tol=_TOLERANCE) and isclose(
        ours.active, theirs.active, rel_tol=_TOLERANCE
    )


def _plain(text: str) -> str:
    return re.sub(r"[-_.]", "", text.lower())
