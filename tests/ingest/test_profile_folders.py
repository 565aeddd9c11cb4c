import csv
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.ingest.aceso import read_aceso
from pipeline.ingest.native import folder_texts, read_folder
from pipeline.ingest.reader import Hints
from pipeline.ingest.tinker import read_tinker
from pipeline.spec.errors import InputError
from pipeline.spec.profile import Block, BlockCost, BlockSample, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.units import GIB, MIB
from pipeline.workflows.catalog import find_model
from pipeline.workflows.files import write_files
from tests.ingest.files import aceso_folder, native_folder, replace_in, tinker_folder

SHAPE = find_model("deepseek-v3")
FULL_INFO = ProfileInfo(
    name="层 =1+1",
    model="m",
    blocks=(Block("tower, left", "vision_layer", 2, frozen=True), Block("layer", "moe_layer", SHAPE.layers)),
    dtype="fp16",
    source="estimated",
    device="d",
    attention="flash",
    device_memory_bytes=80 * GIB,
    devices_per_node=4,
    cluster="c",
    framework="megatron",
    framework_version="0.10",
    library_versions={"torch": "2.13"},
    measured_at="2026-03-01T12:00:00+00:00",
    command="run it",
    tags={"k": "v"},
    notes=("A caveat.",),
    shape=SHAPE,
)

sizes = st.integers(1, 64)
parts = st.none() | st.floats(0, 1e3)
costs = st.builds(BlockCost, *[st.floats(1e3, 1e15)] * 6, *[parts] * (len(BlockCost._fields) - 6))
points = st.tuples(
    st.builds(Sharding, sizes, st.booleans(), sizes, sizes, sizes), sizes, sizes, st.none() | costs
)
links = st.builds(
    LinkSample,
    st.just("all_to_all"),
    st.integers(2, 9),
    st.integers(1, 2),
    sizes,
    st.floats(1e-3, 1e9),
    st.booleans(),
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(costs, st.lists(points, max_size=4), st.lists(links, max_size=3))
def test_a_written_folder_reads_back_in_every_field(tmp_path_factory, cost, more, link_samples):
    samples = [BlockSample(block.name, Sharding(), 1, 8, cost) for block in FULL_INFO.blocks]
    profile = Profile(
        FULL_INFO, (*samples, *(BlockSample("layer", *point) for point in more)), tuple(link_samples)
    )
    write_files(tmp_path_factory.getbasetemp() / "written", folder_texts(profile), home=None)
    assert read_folder(tmp_path_factory.getbasetemp() / "written") == profile


def test_native_defaults(tmp_path):
    profile = read_folder(native_folder(tmp_path / "p", dtype="torch.bfloat16", harness={"any": "thing"}))
    assert (profile.info.source, profile.info.dtype) == ("imported", "bf16")
    assert profile.samples[3] == BlockSample(
        "embedding", Sharding(tp=2, etp=2), 1, 2048, BlockCost(612.75, 2451.25, 8388608, 25192448, 4096)
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("profile.json", '"format": 1', '"format": 2', "Upgrade"),
        ("profile.json", '"model": "toy", ', "", "key model is missing"),
        ("profile.json", '"count": 32', '"count": 0', r"blocks\[1\].count is 0"),
        ("profile.json", '"count": 32', '"count": 4095', "limit is 4,096 blocks"),
        ("profile.json", '"role": "layer"', '"role": "lair"', "lair"),
        ("profile.json", '"role": "embedding"', '"role": "head"', "model's order"),
        ("profile.json", '"bf16"', '"int4"', "dtype 'int4'"),
        ("profile.json", '"format": 1', '"format": 1, "framework_version": 0.10', "in quotes"),
        (
            "profile.json",
            '"count": 32}',
            '"count": 3}, {"name": "x", "role": "mtp", "count": 1}',
            "of block x",
        ),
        ("blocks.csv", "layer,1,1", "layr,1,1", "line 8, column block: .* Did you mean layer"),
        ("blocks.csv", "layer,1,1", "layer,1.5,1", "column tp: 1.5 is not a whole number"),
        ("blocks.csv", "layer,1,1,2048,1225.5", "layer,1,1,2048,0", "cannot take no time"),
        ("links.csv", "send_recv,2,2", "send_recv,2,3", "cannot sit on 3 nodes"),
        ("links.csv", "send_recv", "broadcast", "not one of send_recv"),
    ],
)
def test_a_bad_native_folder_names_the_file_and_the_cause(tmp_path, file, old, new, message):
    replace_in(native_folder(tmp_path / "p") / file, old, new)
    with pytest.raises(InputError, match=message):
        read_folder(tmp_path / "p")


def layer_costs(profile):
    return {(s.sharding.tp, s.sharding.ep): s.cost for s in profile.samples if s.block.endswith("layer")}


def test_tinker_separates_expert_weights_also_where_a_tp_has_one_ep(tmp_path):
    profile = read_tinker(tinker_folder(tmp_path / "p"), Hints(layers=12))
    assert profile.info.blocks[1] == Block("moe_layer", "moe_layer", 12)
    assert profile.info.model == "a_tp9_7b"
    experts = {key: cost.expert_weight_bytes / MIB for key, cost in layer_costs(profile).items()}
    assert experts == {(2, 1): 512, (2, 4): 128, (4, 1): 256}
    assert layer_costs(profile)[2, 1].workspace_bytes == 5 * MIB


def test_tinker_says_when_one_ep_leaves_the_expert_weights_open(tmp_path):
    profile = read_tinker(tinker_folder(tmp_path / "p", 8, [(1, 4), (2, 4)]), Hints())
    assert layer_costs(profile)[1, 4].expert_weight_bytes is None
    assert any("second ep" in note for note in profile.info.notes)


def test_only_tinkers_own_constants_are_assumed(tmp_path):
    folder = tinker_folder(tmp_path / "p", 8)
    (folder / "p2p_inter_node.csv").write_text("Between nodes\n1;1024\n0,5;2\n")
    profile = read_tinker(folder, Hints())
    assert {link.assumed for link in profile.links if link.nodes == 1} == {True}
    assert profile.links[-1] == LinkSample("send_recv", 2, 2, GIB, 500_000, assumed=False)
    assert "not measured" in profile.info.notes[0]


def test_the_awkward_tinker_folder(data):
    folder = data / "tinker/moe-awkward"
    with pytest.raises(InputError, match="--layers"):
        read_tinker(folder, Hints())
    profile = read_tinker(folder, Hints(layers=32))
    assert sum(sample.cost is None for sample in profile.samples) == 12
    assert max(sample.cost.forward_us for sample in profile.samples if sample.cost) < 1e5
    rerun = [
        s.cost.forward_us for s in profile.samples if s[:3] == ("moe_layer", Sharding(8, True, etp=8), 1)
    ]
    assert rerun == [3382.195, 3449.839]
    assert layer_costs(profile)[1, 8] is None
    assert layer_costs(profile)[2, 4].expert_weight_bytes == 258 * MIB
    assert (profile.info.framework_version, profile.info.measured_at) == (None, "2024-11-17T17:50:38+00:00")
    assert read_tinker(data / "tinker/dense7b", Hints()).info.framework_version == "2.0.0"


@pytest.mark.parametrize(
    ("name", "micro_batch", "tp", "expected"),
    [
        ("gpt_1_3B", 1, 1, (5776.526, 9095.313, 96, 1048.032)),
        ("gpt_1_3B", 2, 4, (4474.076, 6360.169, 24, 608.062)),
        ("gpt_13B", 1, 8, (5119.791, 8137.810, 75, 390.032)),
    ],
)
def test_acesos_published_layers(data, name, micro_batch, tp, expected):
    [profile] = [profile for profile in read_aceso(data / "aceso", Hints()) if profile.info.name == name]
    [cost] = [s.cost for s in profile.samples if s[:4] == ("layer", Sharding(tp, etp=tp), micro_batch, 2048)]
    read = (cost.forward_us, cost.backward_us, cost.weight_bytes / MIB, cost.activation_bytes / MIB)
    assert read == pytest.approx(expected, abs=1e-5)
    assert 12 * profile.info.shape.hidden**2 * 2 / tp == cost.weight_bytes


def test_aceso_agrees_with_its_copy_in_tinkers_format(data):
    [summed] = [profile for profile in read_aceso(data / "aceso", Hints()) if profile.info.layers == 40]
    ours = {s[:4]: s.cost[:6] for s in summed.samples}
    copied = read_tinker(data / "tinker/gpt13b-v100", Hints())
    assert len(copied.samples) == len(ours)
    for sample in copied.samples:
        assert ours[sample[:4]] == pytest.approx(sample.cost[:6], rel=1e-6)
    with (data / "aceso/prim_gpt_13B_all_reduce_8gpus.csv").open() as file:
        assert sum(link[:2] == ("all_reduce", 8) for link in summed.links) == len(list(csv.DictReader(file)))


def test_an_unknown_aceso_size_asks_for_its_layers_and_shows_its_length(tmp_path):
    folder = aceso_folder(tmp_path / "a")
    with pytest.raises(InputError, match="--layers"):
        read_aceso(folder, Hints())
    [profile] = read_aceso(folder, Hints(layers=32))
    assert profile.samples[1] == BlockSample(
        "layer", Sharding(), 1, 1024, BlockCost(130, 260, 5 * MIB, 150 * MIB, 26 * MIB, 12 * MIB)
    )
    assert profile.links == (LinkSample("all_gather", 4, 1, 80 * MIB, 1500),)
    assert profile.info == replace(profile.info, model="gpt-2.6b", shape=None, device=None)


def test_a_published_name_with_other_widths_gets_no_shape(tmp_path):
    with pytest.raises(InputError, match="--layers"):
        read_aceso(aceso_folder(tmp_path / "a", "13B"), Hints())


def test_an_aceso_operator_that_failed_or_is_missing(tmp_path):
    table = aceso_folder(tmp_path / "a") / "gpt_2_6B_mbs1_tp1_algo0.csv"
    larger = table.with_name("gpt_2_6B_mbs2_tp1_algo0.csv")
    larger.write_text(table.read_text().replace("enc-op3,10,20", "enc-op3,10000000,10000000"))
    [profile] = read_aceso(table.parent, Hints(layers=2))
    assert [s[:3] for s in profile.samples if s.cost is None] == [("layer", Sharding(), 2)]
    replace_in(table, "enc-op3,10,20,5,5,0,2,1,3\n", "")
    with pytest.raises(InputError, match="15 operators"):
        read_aceso(table.parent, Hints(layers=2))
