"""The argument dump of a log: lines that were cut, the age of the code, and what is not modelled."""

import random

import pytest

from pipeline.ingest.megatron.dump import parse_dump
from pipeline.ingest.megatron.log import read_log
from pipeline.ingest.megatron.parameters import logged_parameters
from pipeline.spec.errors import OTHER_MODEL, InputError
from tests.accuracy.logs import dump, steps

STEPS = steps([9000, 8000, 1000, 1000])
COUNT = " > number of parameters on (tensor, pipeline) model parallel rank (0, 1): {}\n"
LLAMA_STAGE_1 = 16 * (218_103_808 // 2 + 2 * 4096) + 4096 + 128256 * 4096 // 2
"""Half of each matrix, with whole norms, of 16 layers and the head of Llama-3-8B."""


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "job.log").write_text(text)
        (found,), notices = read_log(tmp_path / "job.log")
        return found, " ".join(notices)

    return run


def without(text, name):
    return "".join(line for line in text.splitlines(keepends=True) if f" {name} ." not in line)


@pytest.mark.parametrize("prefix", ["0: ", "[1,0]<stdout>:", "node01: "])
def test_a_line_cut_at_any_place_is_joined_again(prefix):
    lines = dump().splitlines()[1:-2]
    whole = parse_dump("\n".join(lines))
    for index in (1, 3, 5, 6, 10):
        for at in range(1, len(lines[index])):
            pieces = [*lines[:index], lines[index][:at], lines[index][at:], *lines[index + 1 :]]
            labelled = [prefix + piece + " " * (at % 2) for piece in pieces]
            labelled.insert(index + 1, "7: NCCL INFO Connected all rings")
            assert parse_dump("\n".join(labelled)) == whole, lines[index][:at]


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_dump_is_read_right_or_says_what_it_lost(read, seed):
    rng, clean = random.Random(seed), read(dump() + STEPS)[0].setup
    name = rng.choice(["ffn_hidden_size", "tensor_model_parallel_size", "num_query_groups", "swiglu"])
    line = next(line for line in dump().splitlines() if f" {name} ." in line)
    at = line.index(".") + rng.randrange(2, 10)
    rest = rng.choice([f"{line[at:]}", ""])
    try:
        found, said = read(dump().replace(line, f"{line[:at]}\nanother rank speaks\n{rest}") + STEPS)
    except InputError as error:
        found, said = None, str(error)
    assert found.setup == clean if rest else f"lost the value of {name}" in said


def test_a_value_that_every_dump_holds_is_never_a_default(read):
    found, said = read(without(dump(), "ffn_hidden_size") + STEPS)
    assert found.setup.shape is None
    assert "lost the value of ffn_hidden_size" in said


def test_another_ranks_words_after_a_switch_do_not_turn_it_on(read):
    assert read(dump(add_bias_linear="False[rank3]: ready") + STEPS)[0].setup.shape.mlp_bias is False


@pytest.mark.parametrize(
    ("names", "is_core"),
    [
        ({}, False),
        ({"use_mcore_models": False}, False),
        ({"use_mcore_models": True}, True),
        ({"use_legacy_models": True, "deprecated_use_mcore_models": False}, False),
        ({"deprecated_use_mcore_models": False}, True),
        ({"attention_backend": "AttnBackend.auto"}, True),
    ],
)
def test_the_old_code_is_told_from_core(read, names, is_core):
    text = dump(**names) if "use_legacy_models" in names else without(dump(**names), "use_legacy_models")
    assert (read(text + STEPS)[0].setup.framework == "megatron-core") == is_core


def test_the_public_logs_count_exactly_the_parameters_that_we_do(data, monkeypatch):
    monkeypatch.setattr("pipeline.ingest.megatron.parameters._COUNT_TOLERANCE", 0)
    for path in (data / "megatron-logs").glob("*.log"):
        assert logged_parameters(path.read_text(errors="replace"))[0]
        assert OTHER_MODEL not in " ".join(read_log(path)[1]), path.name


def test_a_logs_own_count_is_checked(read):
    assert not read(dump() + COUNT.format(LLAMA_STAGE_1) + STEPS)[1]
    said = read(dump() + COUNT.format(2_500_000_000) + STEPS)[1]
    assert OTHER_MODEL in said
    assert "2,500,000,000" in said and f"{LLAMA_STAGE_1:,}" in said
    assert "9.50 billion" in read(dump() + "Total number of parameters in billions: 9.50\n" + STEPS)[1]


@pytest.mark.parametrize(
    "text",
    [dump(moe_shortcut_connection=True), dump(spec="['my.layers', 'spec']"), dump() + COUNT.format(10**9)],
    ids=["flag", "spec", "count"],
)
def test_a_run_of_another_model_never_feeds_a_calibration(cli, tmp_path, text):
    device = ("--device", "h100-sxm-80gb")
    (tmp_path / "other.log").write_text(text + steps([9000, 8000, 5000, 5000]))
    (tmp_path / "plain.log").write_text(dump() + STEPS)
    assert "another model" in cli("calibrate", tmp_path / "other.log", *device, "--name", "x", code=2).err
    cli("ingest", tmp_path / "other.log", tmp_path / "plain.log", *device)
    fitted = cli("calibrate", "--name", "x", "--json").json
    assert fitted["runs"] == 1
    assert "other" in " ".join(fitted["notes"])
