"""Fits the kernel rates that ship, and prints how far they are from the timings.

python experiments/kernels/fit.py ../shared/data/kernels [--write]
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pipeline.spec
from pipeline.analytic.rate_fit import fit_rates
from pipeline.spec.device import Device
from pipeline.spec.rates import KernelRates, KernelSample, Rate
from pipeline.workflows.catalog import find_device

RATES_FILE = Path(pipeline.spec.__file__).parent / "presets" / "kernel_rates.toml"
HEADER = """\
# Written by experiments/kernels/fit.py. A row is a `Rate` (spec/rates.py): kernel, dtype, size, per_s,
# start_us, half_depth, half_outputs, ramp_us.
# Fitted to timings by NVIDIA (aiconfigurator, Apache-2.0), DeepSeek (DeepEP, MIT) and, for the MI300X,
# Microsoft (AI-benchmarking-guide, MIT) and AMD (TraceLens, MIT).
"""
COPY_SHARE = 0.88
"""Of the memory's peak. The casts reach this on H100 and H200; no table times a plain copy."""
DISPATCH_SMS = 20
"""Megatron's default for DeepEP."""

Timings = Iterator[tuple[str, KernelSample]]


def rows(folder: Path, name: str) -> Iterator[dict]:
    with (folder / f"{name}.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            yield {key: int(text) if text.isdigit() else text for key, text in row.items()}


def products(folder: Path) -> Timings:
    azure = (row for row in rows(folder, "gemm-azure-fp8") if row["device"].startswith("mi300"))
    for row in (*rows(folder, "gemm"), *azure):
        cast = row["dtype"] != "bf16" and not row["device"].startswith("mi300")
        sizes = 1, row["m"], row["k"], row["n"], float(row["time_us"])
        yield row["device"], KernelSample("matmul", row["dtype"], *sizes, cast)
    for row in rows(folder, "quantize"):
        yield row["device"], KernelSample("cast", "fp8", 1, row["m"], row["k"], 1, float(row["time_us"]))


def attention(folder: Path) -> Timings:
    for row in (*rows(folder, "attention"), *rows(folder, "attention-mla")):
        if not row.get("window"):
            heads = row.get("head_dim", 192), row.get("head_dim", 128)
            sizes = row["batch"] * row["heads"], row["seq_len"], *heads, float(row["time_us"])
            yield row["device"], KernelSample("attention", row["dtype"], *sizes)


def experts(folder: Path) -> Timings:
    """The table times whole gated experts. Their three matrices are taken as one product of their mean
    depth, and the bytes of the permutations and the activation are taken off."""
    for row in rows(folder, "moe"):
        held, copies = row["experts"] // row["ep"], row["tokens"] * row["top_k"] // row["ep"]
        if row["routing"] != "balanced" or row["kernel"] == "nongated" or copies < 2 * held:
            continue
        hidden, width, time_us = row["hidden"], row["expert_ffn_hidden"], float(row["time_us"])
        moved = 2 * (copies * (2 * hidden + 3 * width) + 2 * row["tokens"] * hidden)
        other_us = moved / (COPY_SHARE * find_device(row["device"]).memory_bytes_per_s) * 1e6
        if other_us < 0.4 * time_us:
            depth = round(3 / (2 / hidden + 1 / width))
            sizes = held, copies // held, depth, round(3 * hidden * width / depth), time_us - other_us
            yield row["device"], KernelSample("grouped", row["dtype"], *sizes)


def links(folder: Path) -> Timings:
    for row in (*rows(folder, "collectives"), *rows(folder, "collectives-mi300")):
        device = "mi300x-192gb" if row["device"] == "mi300" else row["device"]
        if row["bytes"] >= 512:
            sizes = row["ranks"], row["bytes"], 1, 1, float(row["time_us"])
            yield device, KernelSample(row["op"].replace("alltoall", "all_to_all"), "bf16", *sizes)
    for row in rows(folder, "deepep-one-node"):
        if row["sms"] == DISPATCH_SMS and row["top_k"] >= 4 and row["experts"] >= 128:
            ranks = find_device(row["device"]).devices_per_node
            size = row["tokens"] * row["hidden"] * 2 * ranks * (1 - (1 - 1 / ranks) ** row["top_k"])
            sizes = ranks, round(size), 1, 1, float(row["combine_transmit_us"])
            yield row["device"], KernelSample("deepep", "bf16", *sizes)


def untimed(folder: Path, device: Device, fitted: tuple[Rate, ...]) -> Iterator[Rate]:
    """The rates that a full set needs, where the tables have no timings of the right form."""
    by_kind = {rate[:2]: rate for rate in fitted}
    if ("matmul", "bf16") not in by_kind:
        return
    copy = Rate("copy", "bf16", 0, float(f"{COPY_SHARE * device.memory_bytes_per_s:.4g}"), 2.0)
    yield copy
    if ("cast", "fp8") not in by_kind:
        yield copy._replace(kernel="cast", dtype="fp8")
    if ("grouped", "bf16") not in by_kind:
        yield by_kind["matmul", "bf16"]._replace(kernel="grouped")
    if ("deepep", "bf16") not in by_kind:
        yield by_kind["all_to_all", "bf16"]._replace(kernel="deepep", size=0)
    # HybridEP's table gives bandwidths, for two of the four devices with this NVLink.
    twin = {"b300-sxm": "b200-sxm-180gb", "gb300-nvl72": "gb200-nvl72"}.get(device.name, device.name)
    wanted = {"device": twin, "library": "hybridep", "timed": "api", "link": "nvlink", "dtype": "bf16"}
    found = [float(row["gb_per_s"]) for row in rows(folder, "ep-bandwidth") if wanted.items() <= row.items()]
    if found:
        yield Rate("hybridep", "bf16", 0, round(median(found)) * 1e9, by_kind["deepep", "bf16"].start_us)


def error(rates: KernelRates, sample: KernelSample) -> float:
    kernel, dtype, count, m, k, n, time_us, cast = sample
    if kernel in ("matmul", "grouped"):
        took = rates.matmul_us(dtype, m, k, n) if count == 1 else rates.grouped_us(dtype, count, m, k, n)
        took += cast * (rates.cast_us(dtype, m * k) - rates.cast_us(dtype, 0))
    elif kernel == "attention":
        took = rates.attention_us(dtype, count * m, m / 2, k, n)
    elif kernel == "cast":
        took = rates.cast_us(dtype, m * k)
    else:
        took = rates.dispatch_us(kernel, m) if kernel == "deepep" else rates.collective_us(kernel, count, m)
    return abs(took / time_us - 1)


def table(device: Device, rates: list[Rate]) -> str:
    lines = [
        f'["{device.name}"]',
        f"peak_flops_per_s = {device.peak_flops_per_s('bf16'):g}",
        f"memory_bytes_per_s = {device.memory_bytes_per_s:g}",
        f"intra_node_bytes_per_s = {device.intra_node_bytes_per_s:g}",
        f"power_w = {device.power_w:g}",
        "rates = [",
        *(f"  {json.dumps(rate[:3])[:-1]}, {', '.join(f'{x:g}' for x in rate[3:])}]," for rate in rates),
        "]",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that holds gemm.csv")
    parser.add_argument("--write", action="store_true", help=f"write {RATES_FILE.name}")
    options = parser.parse_args()
    samples, tables, errors = defaultdict(list), [], defaultdict(list)
    for read in (products, attention, experts, links):
        for name, sample in read(options.folder):
            samples[name].append(sample)
    for name, own in samples.items():
        device = find_device(name)
        fitted = fit_rates(
            [one for one in own if one.kernel != "cast"], COPY_SHARE * device.memory_bytes_per_s
        )
        fitted += fit_rates(one for one in own if one.kernel == "cast")
        rates = KernelRates(tuple(sorted([*fitted, *untimed(options.folder, device, fitted)])))
        tables.append(table(device, list(rates.rates)))
        for sample in own if rates.has("copy", "bf16") else ():
            errors[sample.kernel, sample.dtype].append(error(rates, sample))
    print("| kernel | dtype | timings | median error |\n|---|---|--:|--:|")
    for (kernel, dtype), found in sorted(errors.items()):
        print(f"| {kernel} | {dtype} | {len(found)} | {median(found):.1%} |")
    if options.write:
        RATES_FILE.write_text("\n".join([HEADER, *tables]), encoding="utf-8")


if __name__ == "__main__":
    main()
