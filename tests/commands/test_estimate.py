import subprocess
import sys

import pytest

from pipeline.ingest.native import read_folder
from pipeline.store.profiles import load_profile
from pipeline.store.store import Store

ESTIMATE = ("estimate", "--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 4096)


def test_an_estimate_is_stored_once_and_labelled(cli, home, tmp_path):
    first = cli(*ESTIMATE, "--tp", "2,4", "--tag", "try=1", "-o", tmp_path / "out", "--json").json
    again = cli(*ESTIMATE, "--tp", "4,2", "--name", "mine", "--json").json
    assert (first["status"], again["status"]) == ("stored", "relabelled")
    assert first["profile_id"] == again["profile_id"] and first["tp"] == [2, 4]
    stored = load_profile(Store(home), first["profile_id"])
    assert (stored.info.name, stored.info.source, stored.info.tags) == ("mine", "estimated", {"try": "1"})
    assert stored.info.shape.hidden == 4096 and all(link.assumed for link in stored.links)
    assert set(read_folder(tmp_path / "out").samples) == set(stored.samples)


def test_the_output_says_what_was_estimated_and_assumed(cli):
    outcome = cli("estimate", "--model", "kimi-k2.5", "--device", "br104p", "--seq-len", "2048,4096",
                  "--images", 2, "--ep", 64, "--tp", 1)  # fmt: skip
    assert "Estimated profile" in outcome.out and "vision_layer" in outcome.out and "ep 64" in outcome.out
    error = " ".join(outcome.err.split())
    for words in (
        "not measurements",
        "inter-node link is assumed: 25 Gbit/s",
        "Doubtful",
        "tower is frozen",
        "no measured kernel rates",
    ):
        assert words in error


def test_a_v100_gets_fp16_and_unfused_attention_by_default(cli):
    estimated = cli(*ESTIMATE, "--device", "v100-sxm-32gb", "--json").json
    assert (estimated["dtype"], estimated["attention"], estimated["cp"]) == ("fp16", "unfused", [1])


def test_estimating_loads_no_heavy_library():
    code = (
        "import sys\nfrom pipeline.commands.app import main\n"
        f"try: main({[str(word) for word in ESTIMATE]})\n"
        "except SystemExit as stop: assert not stop.code\n"
        "assert not {'torch', 'transformers', 'huggingface_hub', 'mlflow', 'scipy'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "--tp 7",
            "tp 7 does not divide the 32 attention heads of llama3-8b. Use one of 1, 2, 4, 8, 16, 32.",
        ),
        ("--tp 2,7", "tp 7 does not divide"),
        ("--model qwen2.5-7b --tp 14", "4 KV heads"),
        ("--tp 0", "--tp must be a whole number of at least 1, not 0"),
        ("--seq-len -5", "--seq-len must be"),
        ("--micro-batch 0", "--micro-batch must be"),
        ("--devices-per-node 0", "--devices-per-node must be"),
        ("--ep 2", "needs experts"),
        ("--model mixtral-8x7b --ep 3", "does not divide the 8 experts"),
        ("--cp 3", "a sequence length that 6 divides"),
        ("--cp 2 --attention unfused", "needs flash attention"),
        ("--tp 1 --sp", "needs tp above 1"),
        ("--device v100-sxm-32gb --dtype bf16", "v100-sxm-32gb has no bf16"),
        ("--dtype int4", "dtype 'int4' is not modelled"),
        ("--attention fast", "Use flash or unfused"),
        ("--device h1000", "Unknown device"),
    ],
)
def test_bad_input_gets_a_clear_message_and_stores_nothing(cli, flags, words):
    assert words in cli(*ESTIMATE, *flags.split(), code=2).err
    assert cli("profiles", "--json").json == []
