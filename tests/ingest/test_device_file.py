"""Device presets, and users' own devices and clusters."""

import csv

import pytest

from pipeline.spec.units import GIB
from pipeline.workflows.catalog import find_device, preset_device
from tests.ingest.files import native_folder

OWN = """
memory_gib = 48
memory_gb_per_s = 1000
fp16_tflops = 200
intra_node_gb_per_s = 50
inter_node_gbit_per_device = 100
"""


def test_presets_have_the_catalogues_figures(cli, data):
    listed = {device["name"]: device for device in cli("devices", "--json").json}
    rows = list(csv.DictReader((data / "catalog" / "devices.csv").read_text().splitlines()))
    assert list(listed)[: len(rows)] == [row["name"] for row in rows]
    for row in rows:
        device = listed[row["name"]]
        usable = 45 if "usable" in row["note"] else float(row["memory_gb"])
        assert device["memory_bytes"] == usable * GIB
        assert device["memory_bytes_per_s"] == float(row["memory_gb_per_s"]) * 1e9
        assert device["intra_node_bytes_per_s"] == float(row["intra_node_gb_per_s_one_way"]) * 1e9
        assert device["inter_node_bytes_per_s"] * 8 == float(row["assumed_inter_node_gbit_per_device"]) * 1e9
        assert device["inter_node_assumed"]
        for key in ("bf16_tflops", "fp16_tflops", "fp8_tflops", "int8_tops"):
            assert device["peak_flops_per_s"].get(key[:4].rstrip("_"), 0) == float(row[key] or 0) * 1e12
        if any(word in row["note"].lower() for word in ("low confidence", "doubtful", "not checked")):
            assert set(device["doubtful"]) - {"fp32_tflops"}


def test_the_table_marks_what_is_doubtful_or_assumed(cli):
    lines = cli("devices").out.splitlines()
    biren = next(line for line in lines if line.startswith("br104p"))
    assert "512?" in biren and "25 assumed" in biren
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize(
    "text",
    [
        'base = "GH200-96GB"\ncluster = "east"\ndevices_per_node = 2\ninter_node_gbit_per_node = 800\n',
        '[device]\nBase = "gh200-96gb"\n[cluster]\nname = "east"\ndevices-per-node = 2\n'
        'inter_node_gbit_per_device = "400.0"\n',
    ],
)
def test_a_cluster_changes_a_preset(tmp_path, text):
    path = tmp_path / "our pod.toml"
    path.write_text("bf16_tflops = 900\n" + text, encoding="utf-8-sig", newline="\r\n")
    device = find_device(str(path))
    assert (device.name, device.cluster, device.devices_per_node) == ("our pod", "east", 2)
    assert (device.inter_node_bytes_per_s, device.inter_node_assumed) == (50e9, False)
    assert (device.peak_flops_per_s("bf16"), device.memory_bytes) == (900e12, 96 * GIB)
    assert "bf16_tflops" not in device.doubtful and "fp16_tflops" in device.doubtful


def test_the_homes_devices_are_found_by_name_and_a_broken_one_spares_the_rest(cli, home):
    (home / "devices").mkdir(parents=True)
    for name, text in (("ours", OWN), ("broken", "memory_gib = "), ("h100-sxm-80gb", OWN)):
        (home / "devices" / f"{name}.toml").write_text(text)
    listed = cli("devices", "--json")
    assert listed.json[-1]["name"] == "ours"
    assert "broken.toml" in listed.err and "preset" in listed.err
    estimated = cli("estimate", "--model", "gpt2", "--device", "ours", "--seq-len", 64, "--json").json
    assert (estimated["device"], estimated["dtype"]) == ("ours", "fp16")
    assert not any("assumed" in note for note in estimated["notes"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (OWN.replace("= 48", "= 0"), "memory_gib must be a number from"),
        (OWN.replace("= 48", "= nan"), "memory_gib must be"),
        (OWN.replace("= 200", "= 200e12"), "fp16_tflops must be"),
        (OWN.replace("= 48", '= "48 GB"'), "memory_gib must be"),
        (OWN.replace("memory_gib", "memory_gb"), "Did you mean memory_gib"),
        (OWN.replace("fp16_tflops = 200", ""), "Missing: a peak"),
        (OWN + "devices_per_node = -8", "devices_per_node must be"),
        (OWN + "inter_node_gbit_per_node = 800", "inter-node link once"),
        ('base = "h100-sxm"', "Did you mean h100-sxm-80gb"),
        ("memory_gib = ", "not valid TOML"),
    ],
)
def test_a_bad_device_file_is_refused_with_its_cause(cli, tmp_path, text, words):
    path = tmp_path / "mine.toml"
    path.write_text(text)
    error = cli("devices", path, code=2).err
    assert words in error and str(path) in error


def test_a_short_name_is_answered_with_its_variants(cli):
    assert "h100-sxm-80gb, h100-pcie-80gb, " in cli("devices", "H100", code=2).err


@pytest.mark.parametrize(
    ("reported", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm-80gb"),
        ("NVIDIA H100 PCIe", "h100-pcie-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("NVIDIA Tesla V100-SXM2-32GB", "v100-sxm-32gb"),
        ("NVIDIA-H200", "h200-sxm-141gb"),
        ("AMD Instinct MI300X", "mi300x-192gb"),
        ("Ascend910B4", "910b4-32gb"),
        ("Ascend910B4-1", "910b4-64gb"),
        ("NVIDIA H100 NVL", "h100-nvl-94gb"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
        ("Tesla V100-SXM2-16GB", None),
        ("H200", None),
    ],
)
def test_a_drivers_name_finds_its_preset_and_no_other(reported, preset):
    device = preset_device(reported)
    assert (device and device.name) == preset


def test_a_profile_from_a_real_device_is_planned_with_its_spec_sheet(cli, tmp_path):
    cli("ingest", native_folder(tmp_path / "tiny", device="NVIDIA A100-SXM4-80GB"), "--model", "llama3-8b")
    (stored,) = cli("profiles", "--device", "a100-sxm-80gb", "--json").json
    assert stored["tags"] == {"driver_name": "NVIDIA A100-SXM4-80GB"}
    found = cli("search", "--profile", "tiny", "--nodes", 2, "--global-batch", 64, "--json").json
    assert found["candidates"][0]["mfu"] > 0
