import pytest

from pipeline.analytic.estimate import estimate_profile
from pipeline.curves.derive import derive_curves
from pipeline.planning.estimate import curves_of
from pipeline.spec.vision import Images
from pipeline.workflows.catalog import find_device, find_model


@pytest.mark.parametrize("model", ["llama3-8b", "qwen3-vl-30b-a3b"])
def test_an_estimate_has_the_curves_that_polars_derives(model):
    device = find_device("h100-sxm-80gb")
    profile = estimate_profile(find_model(model), device, 4096, micro_batches=[2, 1], images=Images(1))
    assert curves_of(profile) == derive_curves(profile)
