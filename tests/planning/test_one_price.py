"""One job has one price, whether options, a job file, a script or a row of a runs file states it."""

import json
import random

import pytest

import pipeline
from pipeline.spec.run import widths_of
from pipeline.workflows.catalog import find_model
from tests.accuracy.tables import LLAMA, write_runs

DEVICE = "h100-sxm-80gb"


def random_job(rng):
    """An axis that is left out must get the same default from each of the four."""
    model = rng.choice(["llama3-8b", "mixtral-8x7b"])
    tp, pp = rng.choice([1, 2, 4]), rng.choice([1, 2, 4])
    job = {
        "nodes": 8,
        "seq_len": rng.choice([2048, 4096]),
        "global_batch": 512,
        "micro_batch": rng.choice([1, 2]),
        "tp": tp,
        "sp": None if tp == 1 else rng.choice([None, True]),
        "cp": rng.choice([None, 2]),
        "pp": pp,
        "vpp": rng.choice([None, 2]) if pp > 1 else None,
        "zero": rng.choice([None, 1]),
        "recompute": rng.choice([None, "selective", "full", "2"]),
        "fused_cross_entropy": rng.choice([None, True]),
    }
    if model == "mixtral-8x7b":
        job |= {"ep": rng.choice([None, 2, 4]), "etp": rng.choice([None, None, 1])}
    return model, {name: value for name, value in job.items() if value is not None}


def script_of(model, job):
    shape, get = find_model(model), job.get
    recompute = {
        None: "",
        "selective": "--recompute-granularity selective",
        "full": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        "2": "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
    }
    flags = {
        f"torchrun --nnodes {job['nodes']} --nproc_per_node 8 pretrain_gpt.py --bf16 --swiglu": True,
        "--normalization RMSNorm --position-embedding-type rope --disable-bias-linear": True,
        "--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0": True,
        f"--num-layers {shape.layers} --hidden-size {shape.hidden}": True,
        f"--ffn-hidden-size {shape.ffn_hidden} --num-attention-heads {shape.heads}": True,
        f"--group-query-attention --num-query-groups {shape.kv_heads}": True,
        f"--vocab-size {shape.vocab} --seq-length {job['seq_len']}": True,
        f"--global-batch-size {job['global_batch']} --micro-batch-size {job['micro_batch']}": True,
        f"--tensor-model-parallel-size {job['tp']} --pipeline-model-parallel-size {job['pp']}": True,
        "--num-experts 8 --moe-router-topk 2 --moe-grouped-gemm --moe-token-dispatcher-type alltoall": (
            shape.experts
        ),
        "--sequence-parallel": get("sp") or (shape.experts and job["tp"] > 1),
        f"--context-parallel-size {get('cp')}": get("cp"),
        f"--expert-model-parallel-size {get('ep')}": get("ep"),
        "--expert-tensor-parallel-size 1": get("etp"),
        f"--num-layers-per-virtual-pipeline-stage {shape.layers // job['pp'] // 2}": get("vpp"),
        "--use-distributed-optimizer": get("zero"),
        "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te": get("fused_cross_entropy"),
        recompute[get("recompute")]: True,
    }
    return " ".join(text for text, wanted in flags.items() if wanted) + "\n"


def row_of(model, job):
    widths = widths_of(find_model(model))._asdict()
    row = dict.fromkeys(LLAMA) | widths | job | {"device": DEVICE, "devices": 8 * job["nodes"]}
    del row["nodes"]
    return {name: value for name, value in row.items() if value is not None or name in LLAMA}


@pytest.mark.parametrize("seed", range(12))
def test_one_job_has_one_price(seed, tmp_path):
    model, job = random_job(random.Random(seed))
    options = {"model": model, "device": DEVICE, **job}
    (tmp_path / "job.toml").write_text("".join(f"{name} = {json.dumps(v)}\n" for name, v in options.items()))
    (tmp_path / "train.sh").write_text(script_of(model, job))
    wanted = pipeline.simulate(**options)
    price = pytest.approx((wanted["step_time_s"], wanted["peak_memory_bytes"]), rel=1e-9)

    for stated in ({"job": tmp_path / "job.toml"}, {"script": tmp_path / "train.sh", "device": DEVICE}):
        found = pipeline.simulate(**stated)
        assert (found["step_time_s"], found["peak_memory_bytes"]) == price, stated
    (run,) = pipeline.validate(write_runs(tmp_path / "runs.csv", [row_of(model, job) | {"step_time_s": 1}]))[
        "runs"
    ]
    assert (run["predicted_step_time_s"], run["predicted_peak_memory_bytes"]) == price
