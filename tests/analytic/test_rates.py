"""Kernel rates: the fit, the lookups against public timings, and borrowing."""

from dataclasses import replace

import pytest

from pipeline.analytic.rate_fit import fit_rates
from pipeline.analytic.rates import device_rates
from pipeline.spec.errors import InputError
from pipeline.spec.rates import KernelRates, KernelSample, Rate
from pipeline.workflows.catalog import device_names, find_device

COPY = Rate("copy", "bf16", 0, 2e12, 2.0)


def test_the_fit_finds_the_rates_that_made_the_samples():
    made = KernelRates((COPY, Rate("matmul", "bf16", 0, 5e14, 5.0, 300.0, 4e5)))
    sides = (128, 1024, 8192)
    shapes = [(m, k, n) for m in sides for k in sides for n in sides]
    samples = [KernelSample("matmul", "bf16", 1, *shape, made.matmul_us("bf16", *shape)) for shape in shapes]
    found = KernelRates((COPY, *fit_rates(samples, COPY.per_s)))
    for shape in ((4096, 4096, 14336), (300, 512, 2000)):
        assert found.matmul_us("bf16", *shape) == pytest.approx(made.matmul_us("bf16", *shape), rel=0.01)


@pytest.mark.parametrize(("device", "time_us"), [("h100-sxm-80gb", 852.27), ("gb200-nvl72", 395.29)])
def test_fp8_products_agree_with_timings_that_were_not_fitted(device, time_us):
    # Microsoft's AI-benchmarking-guide, square products of 8,192.
    rates = device_rates(find_device(device))
    assert rates.matmul_us("fp8", 8192, 8192, 8192) == pytest.approx(time_us, rel=0.15)


@pytest.mark.parametrize("name", device_names())
def test_no_preset_is_quicker_than_its_spec_sheet(name):
    device = find_device(name)
    rates = device_rates(device)
    for dtype, peak in device.peaks:
        kind = "nvfp4" if dtype == "fp4" else dtype
        least_us = 2 * 16384**3 / peak * 1e6
        assert least_us < rates.matmul_us(kind, *[16384] * 3) <= rates.grouped_us(kind, 1, *[16384] * 3) * 1.1
        assert rates.attention_us(kind, 32 * 16384, 8192, 128, 128) > 4 * 32 * 16384 * 8192 * 128 / peak * 1e6
    assert rates.collective_us("all_gather", 8, 2**32) > 2**32 * 7 / 8 / device.intra_node_bytes_per_s * 1e6
    assert rates.dispatch_us("hybridep", 2**30) > 2**30 / device.intra_node_bytes_per_s * 1e6


def test_rates_are_borrowed_until_they_are_measured():
    device = find_device("910b-64gb")
    assert (device_rates(device).source, device_rates(device).relative) == ("borrowed", "a100-sxm-80gb")
    slower = device_rates(device).rate("matmul")._replace(per_s=device_rates(device).rate("matmul").per_s / 2)
    measured = device_rates(replace(device, measured_rates=(slower,)))
    assert measured.source == "measured"
    assert measured.rate("matmul") == slower
    # What was not timed follows what was.
    assert measured.rate("attention").per_s == pytest.approx(device_rates(device).rate("attention").per_s / 2)


def test_a_device_file_keeps_its_presets_rates_and_takes_a_domain(tmp_path):
    file = tmp_path / "ours.toml"
    file.write_text('base = "GB200-NVL72"\nnvlink_domain = 36\nusable_memory_gib = 180\n')
    device = find_device(str(file))
    assert (device_rates(device).source, device.domain(), device.usable_memory_bytes) == (
        "published", 36, 180 * 2**30
    )  # fmt: skip
    file.write_text('base = "gb200-nvl72"\nnvlink_domain = 70\n')
    with pytest.raises(InputError, match="whole number of hosts"):
        find_device(str(file))
