"""Every format of training log: its steps, timers, pauses and ending."""

import json
import random
from statistics import fmean, median

import numpy as np
import pytest

from pipeline.ingest.logs import timings
from pipeline.ingest.logs.formats import log_format_name, read_any_log
from pipeline.spec.errors import InputError
from pipeline.spec.run import RunSetup
from pipeline.spec.steps import PHASES
from pipeline.spec.units import GIB
from tests.accuracy.logs import dump, steps, timers

TITAN_START = """\
Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=1, etp=1
CUDA capacity: NVIDIA H100 80GB HBM3 with 79.19GiB memory
\x1b[34mModel llama3 8B \x1b[31msize: 8,030,261,248 total parameters\x1b[39m
Applied full activation checkpointing to the model
Using pipeline schedule Interleaved1F1B with 8 microbatches and 4 stages.
Trainer is initialized with local batch size 8, global batch size 32, gradient accumulation steps 1, \
sequence length 4096, total steps 100 (warmup 2)
Training starts at step 1
"""
BRIDGE_START = f"""
{"=" * 70}
Configuration Summary (Non-Default Values vs Megatron Core)
{"=" * 70}

[optimizer] Non-default values (vs Mcore OptimizerConfig):
  use_distributed_optimizer: True  (Mcore default: False)

[model] Non-default values (vs Mcore TransformerConfig):
  bf16: True  (Mcore default: False)
  ffn_hidden_size: 14336  (Mcore default: None)
  gated_linear_unit: True  (Mcore default: False)
  hidden_size: 4096  (Mcore default: 0)
  num_attention_heads: 32  (Mcore default: 0)
  num_layers: 32  (Mcore default: 0)
  num_query_groups: 8  (Mcore default: None)
  pipeline_model_parallel_size: 2  (Mcore default: 1)
  recompute_granularity: 'selective'  (Mcore default: None)

[train]:
  global_batch_size: 32
  micro_batch_size: 2

[dataset]:
  seq_length: 4096

{"=" * 70}
"""


def titan(times_s, tokens=8192, start=TITAN_START):
    lines, clock_s = [(0.0, line) for line in start.splitlines()], 0.0
    for step, time_s in enumerate(times_s, 1):
        clock_s += time_s
        text = f"step: {step:2}  loss:  7.05703  grad_norm:  4.1123  memory: 50.25GiB(63.00%)  "
        lines.append(
            (clock_s, f"\x1b[31m{text}\x1b[34mtps: {round(tokens / time_s):,}  tflops: 1.00  mfu: N/A")
        )
    return "".join(
        f"[titan] 2026-01-01 00:{int(at // 60):02}:{at % 60:06.3f} - root - INFO - ".replace(".", ",")
        + f"{text}\n"
        for at, text in lines
    )


def nemo(times_s):
    return "".join(
        f"Training epoch 0, iteration {step}/99 | lr: 1e-05 | global_batch_size: 32 | global_step: {step} | "
        f"reduced_train_loss: 9.0 | train_step_timing in s: {time_s} | consumed_samples: 8\n"
        for step, time_s in enumerate(times_s)
    )


def trainer(times_s, evaluations=()):
    history, clock_s = [], 0.0
    for step, time_s in enumerate(times_s, 1):
        clock_s += 10 * time_s
        history.append(
            {"step": 10 * step, "loss": 2.0, "train_runtime": clock_s, "num_input_tokens_seen": 900 * step}
        )
        if step in evaluations:
            clock_s += 7
            history.append(
                {"step": 10 * step, "eval_loss": 2.0, "eval_runtime": 7.0, "train_runtime": clock_s}
            )
    history.append({"step": 10 * len(times_s), "train_runtime": clock_s, "train_loss": 2.0})
    return json.dumps(
        {"global_step": 10 * len(times_s), "log_history": history, "train_batch_size": 4}, indent=2
    )


def in_ms(times_s):
    return steps([1e3 * time_s for time_s in times_s])


FORMATS = {
    "Megatron log": in_ms,
    "Megatron-Bridge log": lambda times_s: BRIDGE_START + in_ms(times_s),
    "torchtitan log": titan,
    "NeMo log": nemo,
    "Trainer state": trainer,
}


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **supplied):
        path = tmp_path / "job.log"
        path.write_bytes(text.encode(encoding))
        return read_any_log(path, RunSetup(**supplied))[0][-1]

    return run


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_its_times_however_it_was_captured(read, tmp_path, monkeypatch, name, seed):
    rng = random.Random(seed)
    times_s = [round(rng.uniform(0.9, 1.1), 3) for _ in range(rng.randint(4, 30))]
    clean = FORMATS[name](times_s)
    lines = clean.splitlines()
    if name != "Trainer state":
        prefix = rng.choice(["node01: ", "55: ", "[rank3]:"])
        noise = ["host:1:2 [0] NCCL INFO Channel 00 : 0 -> 1 via P2P"]
        lines = [
            each
            for line in lines
            for each in [prefix + line] * (1 + ("loss" in line)) + noise * rng.randint(0, 1)
        ]
    expected = read(clean)
    monkeypatch.setattr(timings, "MIB", rng.randint(300, 2000))
    run = read(rng.choice(["\n", "\r\n"]).join(lines) + "\n", rng.choice(["utf-8-sig", "utf-16"]))
    assert (run, log_format_name(tmp_path / "job.log")) == (expected, name)
    assert run.log.time_s == pytest.approx(times_s, rel=1e-4)
    steady_s, measured = times_s[2:], run.measured
    assert (measured.step_time_s, measured.mean_step_time_s, measured.p95_step_time_s) == pytest.approx(
        (median(steady_s), fmean(steady_s), np.percentile(steady_s, 95)), rel=1e-4
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_log_is_read_or_refused_by_name(read, name, seed):
    rng, text = random.Random(seed), FORMATS[name]([1.0] * 6)
    for _ in range(8):
        at = rng.randrange(len(text))
        text = (
            text[:at]
            + rng.choice(["", "0", "9" * 30, "\n", "-", "nan", "e99"])
            + text[at + rng.randrange(4) :]
        )
    try:
        measured = read(text).measured
    except InputError as error:
        assert "job.log" in str(error)
    else:
        assert measured.step_time_s is None or 0 <= measured.step_time_s < float("inf")


def test_torchtitan_states_its_job(read):
    run = read(titan([1.0] * 4))
    setup = run.setup
    assert (setup.devices, setup.tp, setup.pp, setup.vpp, setup.dp, setup.zero) == (16, 2, 2, 2, 4, 3)
    assert (setup.global_batch, setup.micro_batch, setup.seq_len, setup.recompute) == (32, 1, 4096, "full")
    assert (run.parameters, run.measured.peak_memory_bytes) == (8_030_261_248, 50.25 * GIB)
    hybrid = TITAN_START.replace("dp_replicate=1, dp_shard=4", "dp_replicate=2, dp_shard=2")
    other = read(titan([1.0] * 4, start=hybrid.replace("full", "selective"))).setup
    assert (setup.dp_shard, other.dp, other.dp_shard, other.recompute_modules) == (None, 4, 2, "per-op")
    in_tokens = "Trainer is initialized with 32768 tokens per DP rank, "
    in_tokens += "131072 tokens per train step, maximum context length 4096, "
    assert read(titan([1.0] * 4, start=in_tokens)).setup.global_batch == 32
    assert read(titan([1.0] * 4) + titan([2.0] * 4).replace("tp=2", "tp=4")).setup.tp == 4


def test_without_its_start_torchtitan_is_timed_by_its_clock_or_by_the_options(read):
    text = titan([5, 3, 2, 2, 2], start="")
    assert read(text).measured.step_time_s == pytest.approx(2, rel=1e-3)
    unclocked = text.replace("2026-01-01", "")
    assert read(unclocked, devices=8, global_batch=16, seq_len=4096).measured.step_time_s == 2
    with pytest.raises(InputError, match="--global-batch"):
        read(unclocked)
    assert "timestamps point to" in read(text, devices=8, global_batch=32, seq_len=4096).note


def test_bridge_gives_its_plan_and_rank_0_gives_its_times(read):
    run = read(BRIDGE_START + "Step Time : 1.23s GPU utilization: 456.7MODEL_TFLOP/s/GPU\n" * 5, devices=16)
    setup = run.setup
    assert (setup.framework, setup.tp, setup.pp, setup.dp, setup.micro_batch) == (
        "megatron-bridge",
        1,
        2,
        8,
        2,
    )
    assert (setup.zero, setup.recompute, setup.widths.kv_heads, setup.widths.vocab) == (
        1,
        "selective",
        8,
        None,
    )
    assert (run.measured.step_time_s, run.measured.steps) == (1.23, 3)


def test_trainer_shows_evaluation_apart_and_needs_times(read):
    run = read(trainer([1.0] * 6, evaluations=[3]))
    assert (run.measured.mean_step_time_s, run.log.pauses) == (1.0, (("evaluation", 30, 7.0),))
    state = {"log_history": [{"step": 5, "loss": 2.0}, {"step": 8, "train_runtime": 20.0}]}
    assert read(json.dumps(state)).measured.step_time_s == 2.5
    with pytest.raises(InputError, match="include_num_input_tokens_seen"):
        read(json.dumps({"log_history": state["log_history"][:1]}))
    with pytest.raises(InputError, match=r"trainer_state\.json"):
        read("{'loss': '5.579', 'grad_norm': '0.2128', 'epoch': '0.125'}\n")


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (timers(optimizer=(2.5, 4)), (0.0025, 0.004, -1)),
        ("max time across ranks (ms):\n    optimizer ......: 4.00\n", (np.nan, 0.004, -1)),
        ("time (ms) | forward-compute: 1.00 | optimizer: 4.00\n", (np.nan, 0.004, -1)),
        (
            "times across ranks (ms):\n  optimizer:\n     rank  0: 2.50\n     rank  7: 4.00\n",
            (0.0025, 0.004, 7),
        ),
    ],
)
def test_every_form_of_timers_belongs_to_the_step_above_it(read, printed, expected):
    log = read(dump() + timers(load_checkpoint=5) + steps([1000] * 3) + printed + steps([1000], first=4)).log
    assert "load-checkpoint" not in log.timers
    assert np.concatenate(log.timers["optimizer"]) == pytest.approx((2, *expected), nan_ok=True)


def test_a_pause_is_set_apart_only_where_it_made_a_step_longer(read):
    text = (
        dump()
        + steps([1000] * 5)
        + "saving checkpoint at iteration       5 to /x\n"
        + steps([4000, 1000], first=6)
    )
    text += (
        " validation loss at iteration 7 | lm loss value: 1\n"
        + timers(evaluate=800)
        + steps([1000, 3000], first=8)
    )
    run = read(text)
    assert [PHASES[phase] for phase in run.log.phase[4:]] == ["steady", "checkpoint", *["steady"] * 3]
    assert run.log.pauses == (("checkpoint", 5, 3.0), ("evaluation", 7, 0.8))
    assert run.measured.mean_step_time_s == pytest.approx(8 / 6)


def test_the_dump_tells_of_an_evaluation_that_a_trimmed_log_does_not_show(data):
    [run], _ = read_any_log(data / "megatron-logs" / "2021_megatron_gpt18b_tp4_pp4.log", RunSetup())
    assert run.log.pauses == (("evaluation", 100, pytest.approx(1.835, abs=0.005)),)


CRASH = (
    "Traceback (most recent call last):\n  File 'x.py'\ntorch.distributed.DistBackendError: NCCL timeout\n"
)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (CRASH, "failed"),
        (CRASH + steps([1000], first=5), "ok"),
        ("slurmstepd: JOB 1 CANCELLED DUE TO TIME LIMIT\n" + CRASH, "ok"),
        ("[after training is done] datetime: 2026\n" + CRASH, "ok"),
        ("Exception ignored in: <function x>\n" + CRASH, "ok"),
        (steps([1000], first=5).replace("1.1E+01", "nan"), "failed"),
    ],
)
def test_only_an_error_that_ends_the_training_is_a_failure(read, ending, status):
    assert read(dump() + steps([1000] * 4) + ending).measured.status == status


def test_options_and_a_script_supply_the_job_of_a_stored_log(cli, tmp_path):
    (tmp_path / "job.log").write_text(nemo([2.5] * 6))
    (tmp_path / "job.sh").write_text(
        "torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py --num-layers 8 --hidden-size 2048 --bf16 "
        "--num-attention-heads 16 --seq-length 4096 --vocab-size 32000 --micro-batch-size 1 "
        "--global-batch-size 64 --tensor-model-parallel-size 2\n"
    )
    cli("ingest", tmp_path / "job.log")
    assert "devices" in cli("validate", code=1).err
    options = "--script", tmp_path / "job.sh", "--micro-batch", 2, "--device", "h100-sxm-80gb"
    assert "global_batch 32, not 64" in " ".join(cli("ingest", tmp_path / "job.log", *options).err.split())
    cli("ingest", tmp_path / "job.log", "--name", "kept")
    query = "SELECT name, devices, tp, dp, micro_batch, global_batch, hidden, "
    query += "parameters > 4e8, precision FROM measured_runs"
    [row] = cli("sql", query, "--json").json
    assert list(row.values()) == ["kept", 16, 2, 8, 2, 32, 2048, True, "bf16"]
    assert cli("validate", "--json").json["runs"][0]["predicted_step_time_s"] > 0
