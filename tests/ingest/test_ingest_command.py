import pytest

from pipeline.store.links import load_links
from pipeline.store.profiles import find_profile, list_profiles
from pipeline.store.store import Store
from tests.ingest.files import aceso_folder, native_folder, nccl_log, replace_in, tinker_folder


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "测量 (copy 2)"
    native_folder(top / "a" / "native")
    tinker_folder(top / "b" / "deep" / "moe")
    aceso_folder(top / "c")
    (top / "nccl.txt").write_text(nccl_log({1024: 9.5}, name="all_reduce"))
    (top / "layouts.csv").write_text("tp,pp,global_batch,micro_batch\n1,1,8,1\n")
    (top / "weights.zip").write_bytes(b"PK\x03\x04")
    (top / "loop").symlink_to(top)
    return top


def names():
    return sorted(profile.info.name for profile in list_profiles(Store()))


def test_a_parent_folder_gives_all_below_it_once(cli, tree):
    first = cli("ingest", tree, "--layers", 8, "--cluster", "east", "--json")
    assert [item["format"] for item in first.json["items"]] == ["native", "Tinker", "Aceso", "nccl-tests"]
    assert "weights.zip" in first.err and "layouts.csv" in first.err
    layers = {profile.info.name: profile.info.layers for profile in list_profiles(Store())}
    assert layers == {"tiny": 32, "moe": 8, "gpt_2_6B": 8}
    again = cli("ingest", tree, *(tree / "c").iterdir(), "--layers", 8, "--cluster", "east", "--json")
    assert [item["status"] for item in again.json["items"]] == ["unchanged"] * 4
    assert len(load_links(Store(), "east")) == 1


def test_ingesting_again_corrects_labels(cli, tmp_path):
    folder = native_folder(tmp_path / "p")
    cli("ingest", folder, "--cluster", "east")
    again = cli("ingest", folder, "--name", "<script>", "--cluster", "west", "--tag", "run=2")
    assert "corrected" in again.out and "'east' -> 'west'" in again.out
    assert names() == ["<script>"]


def test_one_name_for_several_profiles_keeps_them_apart(cli, tmp_path):
    aceso_folder(aceso_folder(tmp_path / "a"), "350M")
    assert "one model at a time" in cli("ingest", tmp_path / "a", "--name", "v100", code=2).err
    cli("ingest", *tmp_path.glob("a/gpt_350M_*"), "--layers", 24)
    assert names() == ["gpt_350M"]
    native_folder(tmp_path / "n" / "1", name="one")
    native_folder(tmp_path / "n" / "2", name="two", model="other")
    cli("ingest", tmp_path / "n", "--name", "new")
    assert names() == ["gpt_350M", "new-one", "new-two"]


def test_a_known_model_supplies_the_shape_and_the_layers(cli, tmp_path):
    cli("ingest", tinker_folder(tmp_path / "moe"), "--model", "Mixtral-8x7B", "--device", "910b2-64gb")
    info = find_profile(Store(), "moe").info
    assert (info.layers, info.shape.experts.count, info.device) == (32, 8, "910b2-64gb")
    folder = native_folder(tmp_path / "p")
    assert "32 layers, but" in cli("ingest", folder, "--model", "llama3-70b", code=2).err
    cli("ingest", folder, "--model", "llama3-70b", "--layers", 80)
    assert find_profile(Store(), "tiny").info.shape.layers == 80
    assert "no known model" in cli("ingest", folder, "--model", "ours").err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("forward_us", "fwd", "missing column forward_us"),
        ("1225.5", "-1", "negative"),
        ("1225.5", "NaN", "NaN"),
    ],
)
def test_one_bad_file_stores_nothing(cli, tmp_path, old, new, message):
    good, bad = native_folder(tmp_path / "good"), native_folder(tmp_path / "bad")
    replace_in(bad / "blocks.csv", old, new)
    assert message in cli("ingest", good, bad, code=2).err
    assert names() == []


def test_a_failure_while_storing_undoes_what_came_before(cli, tmp_path):
    runs = tmp_path / "runs.csv"
    runs.write_text("devices,seq_len,global_batch,micro_batch,tp,pp,dp,step_time_s\n8,2048,8,1,1,1,8,1.5\n")
    folder = native_folder(tmp_path / "p")
    assert "nowhere" in cli("ingest", folder, runs, "--candidate", "nowhere:1", code=2).err
    assert names() == []
    cli("ingest", runs, folder, "--profile", "tiny")
    linked = cli("sql", "SELECT name FROM profiles SEMI JOIN measured_runs USING (profile_id)", "--json")
    assert linked.json == [{"name": "tiny"}]


def test_paths_that_hold_nothing(cli, tmp_path, home):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (native_folder(tmp_path / "half") / "blocks.csv").unlink()
    for name, message in [
        ("empty", "nothing to ingest"),
        ("notes.txt", "no known format"),
        ("gone", "does not exist"),
        ("half", "no blocks.csv"),
    ]:
        assert message in cli("ingest", tmp_path / name, code=2).err
    assert not home.exists()


def test_a_folder_of_links_alone_describes_a_cluster(cli, tmp_path):
    folder = native_folder(tmp_path / "p")
    (folder / "blocks.csv").unlink()
    (folder / "profile.json").unlink()
    cli("ingest", folder, "--cluster", "east")
    assert [link.time_us for link in load_links(Store(), "east")] == [91.5]


def test_curves_show_spread_and_labels(cli, tmp_path):
    folder = native_folder(tmp_path / "p")
    with (folder / "blocks.csv").open("a") as file:
        file.writelines(f"layer,1,1,2048,{us},2451.25,8388608,50384896,4096\n" for us in (1200, 1300))
    cli("ingest", folder)
    layer = ("curves", "tiny", "--block", "layer", "--tp", 1)
    first = cli(*layer, "--json").json["blocks"][0]
    assert (first["forward_us"], first["repeats"], first["label"]) == (1225.5, 3, "measured")
    assert "±3.3%" in cli(*layer).out
    [between] = cli(*layer, "--micro-batch", 3, "--json").json["blocks"]
    assert (between["forward_us"], between["label"]) == (pytest.approx(3 * 1225.5), "interpolated")
    assert "--extrapolate" in cli(*layer, "--micro-batch", 8, code=2).err
    assert "extrapolated" in cli(*layer, "--micro-batch", 8, "--extrapolate").out
    assert "91.5" in cli("curves", "tiny", "--links").out
    assert "Did you mean tiny" in cli("curves", "tony", code=2).err


def test_the_public_profiles(cli, data):
    cli("ingest", data / "aceso", data / "native", data / "tinker", "--layers", 32)
    assert len(names()) == 8
    assert find_profile(Store(), "gpt_13b").info.shape.hidden == 5120
    assert cli("sql", "SELECT count(*) AS runs FROM measured_runs", "--json").json == [{"runs": 0}]


def test_a_profile_that_is_cut_short_or_in_doubtful_units_says_so(cli, tmp_path):
    blocks = native_folder(tmp_path / "tiny") / "blocks.csv"
    assert "cut short" not in cli("ingest", blocks.parent).err
    blocks.write_text(blocks.read_text().rstrip()[:-1].replace("output_bytes", "Output (KB)"))
    said = " ".join(cli("ingest", blocks.parent).err.split())
    assert "blocks.csv has no line break after its last row" in said and "name it output_kib" in said
