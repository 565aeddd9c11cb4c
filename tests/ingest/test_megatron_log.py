"""The log reader, on the public samples and on logs made to show one trouble each."""

import random
import tracemalloc
from statistics import median

import pytest

from pipeline.ingest.megatron.log import read_log
from pipeline.spec.errors import InputError
from pipeline.spec.units import MIB
from tests.accuracy.logs import dump, memory, steps

SAMPLES = {
    "2021_megatron_gpt18b_tp4_pp4": ((1, 4, 4, 1), (1, 4), 1380.6, 26204.56, "megatron-legacy"),
    "2023_megds_gpt6.7b_dp16": ((16, 1, 1, 1), (2, 2048), 75182.4, 68581.81, "megatron-deepspeed"),
    "2026_mcore_llama1b_tp2_dp28": ((28, 2, 1, 1), (4, 336), 1340.45, 43480.89, "megatron-core"),
    "2026_megds_qwen7b_pp4_dp4": ((4, 1, 4, 1), (1, 16), 25806.15, 16504.18, "megatron-deepspeed"),
    "2026_primus_dsv2lite_ep8": ((8, 1, 1, 8), (14, 896), 32059.25, 227548.37, "megatron-core"),
}


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        path = tmp_path / "job.log"
        path.write_bytes(text.encode(encoding))
        return read_log(path)

    return run


@pytest.mark.parametrize("name", SAMPLES)
def test_public_logs_give_their_known_values(data, name):
    degrees, batches, step_ms, allocated_mib, framework = SAMPLES[name]
    (run,), _ = read_log(data / "megatron-logs" / f"{name}.log")
    setup = run.setup
    assert (setup.dp, setup.tp, setup.pp, setup.ep) == degrees
    assert (setup.micro_batch, setup.global_batch, setup.framework) == (*batches, framework)
    assert run.measured.step_time_s * 1e3 == pytest.approx(step_ms, abs=1e-6)
    assert run.measured.peak_memory_bytes / MIB == pytest.approx(allocated_mib, abs=0.005)


@pytest.mark.parametrize("seed", range(10))
def test_prefixes_colours_noise_and_encodings_change_nothing(read, seed):
    rng = random.Random(seed)
    times = [round(rng.uniform(900, 1100), 1) for _ in range(rng.randint(3, 30))]
    clean = dump() + steps(times) + memory(1234.5)
    prefix = rng.choice(["node01: ", "55: ", "[default7]:", "\x1b[32m[INFO]\x1b[0m [utils.py:42] : "])
    lines = []
    for line in clean.splitlines():
        lines += [prefix + line] * (rng.choice([1, 2]) if "elapsed" in line else 1)
        lines += ["host:1:2 [0] NCCL INFO Channel 00 : 0 -> 1 via P2P"] * rng.randint(0, 1)
    (run,), _ = read(rng.choice(["\n", "\r\n"]).join(lines) + "\n", rng.choice(["utf-8-sig", "utf-16"]))
    assert run == read(clean)[0][0]
    assert run.measured.step_time_s == pytest.approx(median(times[2:]) / 1e3)


def test_a_log_without_a_finished_step_says_so(read):
    (run,), notices = read(dump())
    assert (run.measured.status, run.measured.step_time_s) == ("unfinished", None)
    assert "no finished step" in notices[0]


@pytest.mark.parametrize("device", ["CUDA", "HIP", "NPU"])
def test_running_out_of_memory_is_reported(read, device):
    (run,), notices = read(dump() + f"RuntimeError: {device} out of memory. Tried to allocate 2.00 GiB\n")
    assert run.measured.status == "oom"
    assert "out of memory" in notices[0]


def test_a_log_without_its_dump_keeps_its_times(read):
    (run,), notices = read(steps([9000, 8000, 1000, 1200, 1100]))
    assert (run.measured.step_time_s, run.setup.global_batch, run.setup.tp) == (1.1, 32, None)
    assert "--script" in notices[0]


def test_a_file_with_neither_dump_nor_steps_is_refused(read):
    with pytest.raises(InputError, match="no finished step"):
        read("using world size: 8\n")


def test_each_restart_warms_up_again(read):
    (run,), _ = read(dump() + steps([9000, 8000, 1000]) + dump() + steps([9000, 8000, 1200], first=4))
    assert (run.measured.step_time_s, run.measured.steps) == (1.1, 2)


def test_a_restart_with_another_plan_is_another_run(read):
    died = dump(micro_batch_size=4) + "torch.OutOfMemoryError: CUDA out of memory.\n"
    runs, _ = read(died + dump() + steps([9000, 8000, 1000]))
    assert [(run.setup.micro_batch, run.measured.status) for run in runs] == [(4, "oom"), (1, "ok")]


def test_a_batch_ramp_is_left_out(read):
    (run,), _ = read(dump() + steps([500] * 9, batch=16) + steps([1000] * 3, first=10))
    assert (run.setup.global_batch, run.measured.step_time_s) == (32, 1.0)


def test_a_line_cut_short_is_no_timing(read):
    (run,), _ = read(
        dump() + steps([9000, 8000, 1000]) + " iteration 4/ 9 | elapsed time per iteration (ms): 10"
    )
    assert run.measured.steps == 1


def test_times_in_seconds_and_a_short_run(read):
    (run,), notices = read(dump() + steps([30.5, 20.5]).replace("(ms)", "(s)"))
    assert run.measured.step_time_s == 20.5
    assert "warm-up" in notices[0]


def test_memory_is_the_most_of_any_rank_even_on_a_shared_line(read):
    (run,), _ = read(dump() + steps([1000] * 3) + memory(100).rstrip() + memory(300).rstrip() + memory(200))
    assert run.measured.peak_memory_bytes == 300 * MIB


def test_a_long_log_is_streamed(tmp_path):
    path = tmp_path / "long.log"
    path.write_text("noise\n" * 170_000 + dump() + (steps([1000] * 50) + "x" * 10**6 + "\n") * 40)
    tracemalloc.start()
    (run,), _ = read_log(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.measured.steps == 50 * 40 - 2
    assert peak_bytes < path.stat().st_size / 4
