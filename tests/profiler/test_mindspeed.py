"""Each MindSpeed version against a stand-in checkout that has only that version's modules."""

import shutil
from pathlib import Path

import pytest

from pipeline.frameworks.mindspeed import MINDSPEED_CORES
from pipeline.profiler.worker.mindspeed_versions import PRETRAINING, entry_points_of, load_entry_point
from pipeline.spec.profile import Sharding
from tests.profiler.tiny import MOE, REPEATS, SEQ_LEN, check_contract, model_folder

PATCH, INITIALIZE = "patch", "initialize_megatron"
ITERATORS, CONFIG = "build_train_valid_test_data_iterators", "core_transformer_config_from_args"
CORE_06 = {
    "megatron.training": "get_args",
    "megatron.training.training": ITERATORS,
    "megatron.training.arguments": CONFIG,
    "megatron.legacy.model": "Float16Module",
}
MODELLINK = CORE_06 | {"modellink": PATCH, "modellink.initialize": INITIALIZE}
LAYOUTS = {
    "1.0": {
        "modellink": PATCH,
        "megatron": f"{INITIALIZE}, get_args",
        "megatron.model": "Float16Module",
        "megatron.training": ITERATORS,
        "megatron.arguments": CONFIG,
    },
    "1.1": MODELLINK,
    "1.2": MODELLINK,
    "1.0.0": CORE_06 | {"modellink": PATCH, "modellink.training.initialize": INITIALIZE},
    "2.0.0": CORE_06 | {"mindspeed_llm": PATCH, "mindspeed_llm.training.initialize": INITIALIZE},
    "2.3.0": {name: names for name, names in CORE_06.items() if "legacy" not in name}
    | {"mindspeed_llm.megatron_adaptor": PATCH, "megatron.training.initialize": INITIALIZE},
}
TUNING = {
    "mindspeed_llm.tasks.posttrain.sft.sft_trainer": "SFTTrainer",
    "mindspeed_llm.tasks.posttrain.utils": "tuning_datasets_provider as train_valid_test_datasets_provider",
}
SCRIPT = f"""
torchrun --nproc_per_node 8 --nnodes 1 pretrain_gpt.py $STYLE \\
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --num-layer-list 1,3 \\
    --num-layers 4 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --vocab-size 256 \\
    --group-query-attention --num-query-groups 2 --swiglu --disable-bias-linear --normalization RMSNorm \\
    --position-embedding-type rope --seq-length {SEQ_LEN} --micro-batch-size 4 --global-batch-size 64 \\
    --bf16 --sequence-parallel --recompute-granularity selective --load checkpoints --save checkpoints
"""
LAYER_PARAMETERS = 64 * (64 + 2 * 32) + 64 * 64 + 3 * 64 * 128 + 2 * 64


def write_checkout(folder, layout):
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("mindspeed_stand_in.py"), folder)
    (folder / "pretrain_gpt.py").write_text(
        "from mindspeed_stand_in import get_batch, model_provider, train_valid_test_datasets_provider\n"
    )
    for module, names in layout.items():
        path = folder.joinpath(*module.split("."), "__init__.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        text = f"from mindspeed_stand_in import {names}\n" + "patch()\n" * (names == PATCH)
        # The real megatron.core must still be found.
        path.write_text(text + "__path__ = __import__('pkgutil').extend_path(__path__, __name__)\n")
    return folder


@pytest.fixture
def log(tmp_path, monkeypatch):
    for name in ("ML_VERSION", "ML_PATH", "IS_TUNE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "stand-in.log"))
    (tmp_path / "train.sh").write_text(SCRIPT)
    return tmp_path / "stand-in.log"


@pytest.mark.parametrize(
    ("version", "tune"),
    [
        *(pytest.param(one, False, marks=[pytest.mark.thorough] * (one != "1.1")) for one in LAYOUTS),
        pytest.param("2.0.0", True, marks=pytest.mark.thorough),
        ("2.3.0", True),
    ],
)
def test_each_row(cli, tmp_path, monkeypatch, log, version, tune):
    checkout = write_checkout(tmp_path / "checkout", LAYOUTS[version] | (TUNING if tune else {}))
    chosen = ["--framework-version", version, "--framework-path", checkout, *["--full-tune"] * tune]
    if version in ("1.2", "2.0.0"):  # As Tinker chooses.
        chosen = []
        for name, value in {"ML_VERSION": version, "ML_PATH": checkout, "IS_TUNE": int(tune)}.items():
            monkeypatch.setenv(name, str(value))
    style = "--use-legacy-models" if version in ("1.0", "1.1") else "--use-mcore-models"
    cli("profile", "--script", tmp_path / "train.sh", "--set", f"STYLE={style}", *chosen, "--devices", 1,
        "--micro-batch", 2, "--repeats", REPEATS, "--output", tmp_path / "out")  # fmt: skip

    costs = check_contract(tmp_path / "out", "mindspeed")
    assert costs["layer", Sharding(), 2].weight_bytes == 2 * LAYER_PARAMETERS
    assert costs["head", Sharding(), 2].weight_bytes == 2 * 256 * 64
    events = {"fine-tuning batch" if tune else "pre-training batch"}
    assert set(log.read_text().splitlines()) == events | (
        {"legacy Float16Module"} if version != "2.3.0" else set()
    )
    assert cli("sql", "SELECT framework_version FROM profiles", "--json").json == [
        {"framework_version": version}
    ]


@pytest.mark.thorough
def test_a_model_without_a_script_on_two_ranks(cli, tmp_path, log):
    checkout = write_checkout(tmp_path / "checkout", LAYOUTS["2.3.0"])
    cli("profile", "--model", model_folder(tmp_path, MOE), "--seq-len", SEQ_LEN, "--framework", "mindspeed",
        "--framework-version", "2.3.0", "--framework-path", checkout, "--tp", 2, "--etp", 2,
        "--micro-batch", 1, "--repeats", REPEATS, "--no-links", "--output", tmp_path / "out")  # fmt: skip
    costs = check_contract(tmp_path / "out", "mindspeed")
    assert costs["moe_layer", Sharding(2, True, etp=2), 1].expert_weight_bytes == 4 * 3 * 64 * 64 * 4


def test_a_checkout_of_another_version_is_named_as_the_cause(cli, tmp_path, log):
    checkout = write_checkout(tmp_path / "checkout", LAYOUTS["2.3.0"])
    options = [
        "--script",
        tmp_path / "train.sh",
        "--set",
        "STYLE=",
        "--framework-path",
        checkout,
        "--devices",
        1,
    ]
    message = cli("profile", *options, code=1).err
    assert "Found no modellink" in message and "ML_VERSION" in message


def test_fine_tuning_on_2_3_0_falls_back_on_the_entry_points_of_2_0_0(tmp_path, monkeypatch):
    module = tmp_path / "mindspeed_llm" / "training" / "initialize.py"
    module.parent.mkdir(parents=True)
    module.write_text("initialize_megatron = 'the old place'")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_entry_point(entry_points_of("2.3.0", True), INITIALIZE) == "the old place"


@pytest.mark.parametrize(
    ("options", "known"),
    [
        (["9.9"], "1.0, 1.1, 1.2, 1.0.0, 2.0.0, 2.1.0, 2.2.0, 2.3.0, 26.0.0, 26.1.0."),
        (["1.1", "--full-tune"], "fine-tuning. Known: 2.0.0, 2.1.0, 2.2.0, 2.3.0, 26.0.0, 26.1.0."),
    ],
)
def test_an_unknown_version_lists_the_known_ones(cli, log, options, known):
    given = ["--model", "llama2-7b", "--seq-len", 64, "--framework", "mindspeed", "--framework-version"]
    assert known in cli("profile", *given, *options, code=2).err


def test_the_worker_and_the_search_know_the_same_versions():
    assert list(PRETRAINING) == list(MINDSPEED_CORES)
