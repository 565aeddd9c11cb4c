"""The reader of measured runs."""

from pathlib import Path

import pytest

from pipeline.ingest.runs_csv import COLUMNS, looks_like_runs, read_runs
from pipeline.spec.errors import InputError
from pipeline.spec.units import GIB

CLEAN = (
    "device,devices,global_batch,tp,sp,layers_per_stage,recompute,step_time_s,peak_memory_gib,memory_kind\n"
    'h100-sxm-80gb,8,32,2,1,"15,17",full,1.25,40.5,nvidia-smi\n'
)


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        path = tmp_path / "runs.csv"
        path.write_bytes(text.encode(encoding))
        return read_runs(path)

    return run


def test_cells_are_read_and_empty_ones_stay_unstated(read):
    (run,), notices = read(CLEAN)
    assert (run.setup.tp, run.setup.sp, run.setup.layers_per_stage) == (2, True, (15, 17))
    assert (run.setup.pp, run.setup.zero, run.setup.flash_attention) == (None, None, None)
    assert run.measured[:4] == ("ok", 1.25, 40.5 * GIB, "nvidia-smi")
    assert not notices


def test_a_spreadsheet_export_reads_as_the_clean_file(read):
    saved = (
        "Our runs\r\nDevice;Devices;Global Batch;TP;SP;Layers per stage;Recompute;Step time (s);"
        "Peak memory GiB;Memory kind\r\n\r\nH100-SXM-80GB;8;32;2;TRUE;15,17;Full;1,25;40,5;NVIDIA-SMI\r\n"
    )
    (run,), (clean,) = read(saved, "utf-16")[0], read(CLEAN)[0]
    assert (run.setup, run.measured) == (clean.setup, clean.measured)


def test_a_misspelt_column_is_named(read):
    assert "Did you mean step_time_s" in read(CLEAN.replace("step_time_s", "step_tme_s"))[1][0]


@pytest.mark.parametrize(
    ("old", "new", "column"),
    [("1.25", "-1", "step_time_s"), ("1.25", "0", "step_time_s"), ("1.25", "inf", "step_time_s"),
     (",2,1,", ",two,1,", "tp"), ("full", "most", "recompute"), ("15,17", "15+17", "layers_per_stage"),
     ("40.5", "43486543872", "peak_memory_gib")],
)  # fmt: skip
def test_a_bad_cell_is_refused_with_its_place(read, old, new, column):
    with pytest.raises(InputError, match=f"line 2, column {column}"):
        read(CLEAN.replace(old, new))


def test_other_tables_are_not_taken_for_runs():
    assert looks_like_runs(CLEAN)
    assert not looks_like_runs("block,tp,micro_batch,seq_len,forward_us\nlayer,1,1,2048,10\n")


def test_the_public_table_reads_whole(data):
    runs, notices = read_runs(data / "runs" / "training.csv")
    assert len(runs) == len((data / "runs" / "training.csv").read_text().splitlines()) - 1
    assert not notices


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("16,4,", (16, 4)), (",4,4", (16, 4)), ("16,4,4", (16, 4)), ("4,1,8", (4, 8)), (",4,", (None, None))],
)
def test_nodes_give_whichever_of_the_device_counts_is_empty(tmp_path, cells, expected):
    path = tmp_path / "runs.csv"
    path.write_text(f"global_batch,devices,nodes,devices_per_node\n64,{cells}\n")
    [run], _ = read_runs(path)
    assert (run.setup.devices, run.setup.devices_per_node) == expected


@pytest.mark.parametrize("cells", ["16,4,8", "16,3,", "2,4,", "16,1,8"])
def test_nodes_that_contradict_the_devices_are_refused(tmp_path, cells):
    path = tmp_path / "runs.csv"
    path.write_text(f"global_batch,devices,nodes,devices_per_node\n64,{cells}\n")
    with pytest.raises(InputError, match="line 2, column nodes"):
        read_runs(path)


MODERN = (
    "global_batch,precision,dispatcher,recompute,recompute_modules,recompute_layers,cuda_graphs,offload,"
    "pp_layout,moe_routing\n"
)


def test_the_columns_of_modern_runs(read):
    rows = (
        "32,FP8_Current,DeepEP,,mlp+MLA_up_proj,,Partial:attn,,Et*4|(tt|)*2tmL,Token drop\n"
        "32,,all-to-all,full,,3,yes,Optimizer,,\n"
    )
    (first, second), notices = read(MODERN + rows)
    setup = first.setup
    assert (setup.precision, setup.dispatcher, setup.moe_routing) == ("fp8-current", "deepep", "token-drop")
    assert (setup.recompute, setup.recompute_modules) == ("selective", "mla_up_proj,mlp")
    assert (setup.cuda_graphs, setup.layers_per_stage) == ("partial:attn", (4, 2, 2, 1))
    assert (second.setup.dispatcher, second.setup.recompute, notices) == ("alltoall", "3", [])


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ("32,fp6,,,,,,,,", "precision"),
        ("32,,,,mpl,,,,,", "recompute_modules"),
        ("32,,,,,,,,Et*|x,", "pp_layout"),
    ],
)
def test_a_word_that_is_not_modelled_names_its_column(read, row, column):
    with pytest.raises(InputError, match=column):
        read(MODERN + row + "\n")


def test_the_manual_names_every_column():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    assert sorted(column for column in COLUMNS if f"`{column}`" not in page) == []
