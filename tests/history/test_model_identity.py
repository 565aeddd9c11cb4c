"""A model is known by its shape, not by the name of the file that it came from."""

from dataclasses import replace

import pytest

from pipeline.store.store import Store
from pipeline.workflows.catalog import find_model
from pipeline.workflows.query import run_query
from pipeline.workflows.script import read_script
from tests.history.values import make_profile, store_profile

SCRIPT = """
torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py --num-layers {} --hidden-size {} \\
    --ffn-hidden-size {} --num-attention-heads {} --group-query-attention --num-query-groups 8 \\
    --vocab-size 128256 --swiglu --bf16 --untie-embeddings-and-output-weights --disable-bias-linear \\
    --position-embedding-type rope --normalization RMSNorm \\
    --seq-length 2048 --micro-batch-size 1 --global-batch-size 64
"""
SMALL, LARGE = (32, 4096, 14336, 32), (80, 8192, 28672, 64)


@pytest.mark.parametrize(
    ("sizes", "comment", "name"),
    [
        (SMALL, "", "llama3-8b"),
        (LARGE, "", "llama3-70b"),
        (LARGE, "# from /models/Llama-3.1-70B", "llama3.1-70b"),
        ((16, 4096, 14336, 32), "# half of llama3-8b", "dense-16x4096-4.5b"),
    ],
)
def test_a_scripts_model_is_named_after_its_shape(tmp_path, sizes, comment, name):
    (tmp_path / "train.sh").write_text(comment + SCRIPT.format(*sizes))
    assert read_script(tmp_path / "train.sh").recipe.model.name == name


def test_two_models_that_a_store_holds_under_one_name_stay_apart(cli, tmp_path):
    job = ("--device", "h100-sxm-80gb", "--tp", 8, "--pp", 4, "--vpp", 1, "--cp", 1, "--micro-batch", 1)
    for sizes in (SMALL, LARGE):
        (tmp_path / "train.sh").write_text(SCRIPT.format(*sizes))
        profile_id = cli("search", "--script", tmp_path / "train.sh", *job, "--json").json["profile_id"]
        cli("label", "profile", profile_id, "--model", "train")  # As the first release named it.
    ids = dict(row.values() for row in run_query(Store(), "SELECT layers, model_id FROM profiles"))
    refusal = " ".join(cli("trends", "--model", "train", code=2).err.split())
    assert f"{ids[80]} (train, 80 layers of width 8192)" in refusal
    trend = cli("trends", "--model", ids[80], "--json").json
    assert [row["change"] for row in trend["profiles"] + trend["throughput"]] == [None, None]
    assert len(run_query(Store(), named="best_plan_per_cluster")) == 2


def test_what_makes_two_models_the_same(cli):
    llama = find_model("llama3-8b")
    shapes = {
        "same": [llama, replace(llama, name="x", vocab=129024, hidden_dropout=True, max_positions=0), None],
        "vocab": [replace(llama, vocab=32000)],
        "mlp": [replace(llama, ffn_hidden=11008)],
        "experts": [replace(llama, experts=find_model("mixtral-8x7b").experts)],
        "unknown": [None],
    }
    with Store().write():
        for model, group in shapes.items():
            for number, shape in enumerate(group):
                store_profile(Store(), make_profile(model=model, shape=shape, cluster=f"{number}"))
        store_profile(Store(), make_profile(model="renamed", shape=llama))
    rows = run_query(
        Store(), "SELECT list(DISTINCT model ORDER BY model) AS names, model_id FROM profiles GROUP BY 2"
    )
    assert sorted(row["names"] for row in rows) == [
        ["experts"],
        ["mlp"],
        ["renamed", "same"],
        ["unknown"],
        ["vocab"],
    ]
    assert {"names": ["renamed", "same"], "model_id": "80cc1710"} in rows, "a release must not change an id"
    trend = cli("trends", "--model", "same", "--json").json
    assert len(trend["profiles"]) == 4 and "renamed are included" in trend["notes"][0]
