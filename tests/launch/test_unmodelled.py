"""No flag that changes the answer is dropped in silence."""

from importlib.resources import files
from itertools import combinations

import pytest

from pipeline.ingest.megatron.unmodelled import flags
from pipeline.spec.errors import OTHER_MODEL
from pipeline.workflows.script import read_script
from tests.launch.plans import CASES

GPU = ("--device", "h100-sxm-80gb")


@pytest.fixture
def script(tmp_path):
    def write(more, nodes="1"):
        code = (CASES / "sourced_shape.sh").read_text().replace("--nnodes 1", f"--nnodes {nodes}")
        (tmp_path / "shape.inc.sh").write_text((CASES / "shape.inc.sh").read_text())
        (tmp_path / "t.sh").write_text(f"{code.rstrip()} {more}\n")
        return tmp_path / "t.sh"

    return write


def test_each_flag_has_one_class_and_the_modelled_ones_are_read():
    table = flags()
    classes = (table.modelled, table.unpriced, table.other_model, table.refused, table.harmless)
    assert not [name for one, other in combinations(classes, 2) for name in set(one) & set(other)]
    packages = ("pipeline.ingest.megatron", "pipeline.launch", "pipeline.frameworks")
    readers = [file for package in packages for file in files(package).iterdir()]
    source = "".join(file.read_text() for file in readers if file.name.endswith(".py"))
    assert not [name for name in table.modelled if f'"{name}"' not in source]


def test_a_misspelt_flag_is_named_with_the_nearest(script):
    (warning,) = [
        note for note in read_script(script("--sequence-paralel --zzz 1")).notes if "Warning" in note
    ]
    assert "--sequence-paralel (nearest known: --sequence-parallel), --zzz." in warning


@pytest.mark.parametrize(
    ("spec", "warned"),
    [
        ("mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec", None),
        ("mindspeed_llm.tasks.models.spec.qwen_spec layer_spec", "the nearest known is qwen3_spec"),
        ("mine.qwen3_spec layer_spec", "--spec mine.qwen3_spec"),
        ("$SPEC", "--spec (an unknown spec"),
    ],
)
def test_a_spec_is_known_or_warned_of(script, spec, warned):
    notes = read_script(script(f"--spec {spec}")).notes
    assert warned in notes[0] if warned else not [note for note in notes if "Warning" in note]


@pytest.mark.parametrize("name", flags().other_model)
def test_a_flag_that_changes_the_model_is_warned_of(script, name):
    flag = "--" + name.replace("_", "-")
    warning = read_script(script(f"{flag} 7")).notes[0]
    assert warning.startswith(OTHER_MODEL) and flag in warning


@pytest.mark.parametrize("name", flags().refused)
def test_a_flag_of_another_kind_of_model_is_refused(script, name):
    flag = "--" + name.replace("_", "-")
    assert flag in read_script(script(f"{flag} 7")).missing["model"]


def test_export_repeats_the_warning(cli, script):
    cli("search", "--script", script("--freeze-all-layers"), *GPU, "--tp", 2, "--pp", 1)
    assert cli("export", "last").err.startswith(OTHER_MODEL)
    assert "--freeze-all-layers" in cli("export", "last", "--json").json["notes"][0]


def test_an_elastic_node_count_says_what_it_was_taken_for(script):
    job = read_script(script("", nodes="1:4"))
    assert job.nodes == 4
    assert any("--nnodes 1:4 is taken for its largest size, 4 nodes" in note for note in job.notes)


def test_slime_states_its_cluster_and_leaves_the_rest_to_its_defaults(tmp_path):
    (tmp_path / "shape.inc.sh").write_text((CASES / "shape.inc.sh").read_text())
    (tmp_path / "t.sh").write_text(
        'source "$(dirname "$0")/shape.inc.sh"\nray job submit -- python3 train.py --actor-num-nodes 2 '
        "--actor-num-gpus-per-node 4 ${SHAPE_FLAGS[@]} --global-batch-size 64 --context-parallel-size 2 "
        "--max-tokens-per-gpu 4096 --sglang-mem-fraction-static 0.7"
    )
    job = read_script(tmp_path / "t.sh")
    assert (job.nodes, job.devices_per_node, job.recipe.seq_len, job.recipe.dtype) == (2, 4, 8192, "bf16")
    assert job.strategy.describe() == "tp1 cp2 pp1 dp4 mb1 zero1"
    assert ["training step" in note for note in job.notes if "Warning" in note] == [True]
