"""The trace reader: against known values, and against counting microsecond by microsecond."""

import csv
import gzip
import json
import random
import tracemalloc

import pytest

from pipeline.ingest.reader import Hints
from pipeline.ingest.traces import stream
from pipeline.ingest.traces.classes import kernel_class
from pipeline.ingest.traces.reader import read_trace
from pipeline.spec.errors import InputError
from pipeline.spec.profile import LinkSample
from tests.ingest import traces
from tests.ingest.traces import document, event, write

COLUMNS = {
    "gpu_span_ms": "span_s",
    "compute_ms": "compute_s",
    "comm_ms": "comm_s",
    "exposed_comm_ms": "exposed_comm_s",
    "exposed_memcpy_ms": "exposed_copies_s",
    "idle_ms": "idle_s",
}


def read(path, **hints):
    return read_trace(path, Hints(**hints))


def test_the_public_traces_match_their_known_values(cli, data):
    names = [item["name"] for item in cli("ingest", data / "traces", "--json").json["items"]]
    assert names == ["nanogpt-after", "nanogpt-before", "nanogpt-ranks"]
    query = """
        SELECT origin, 'all' AS step, t.* EXCLUDE (origin) FROM traces AS t UNION ALL BY NAME
        SELECT origin, step::VARCHAR AS step, s.* EXCLUDE (step)
        FROM trace_steps AS s JOIN traces USING (trace_id)
    """
    stored = {(row["origin"], row["step"]): row for row in cli("sql", query, "--json").json}
    expected = list(csv.DictReader((data / "traces" / "expected.csv").read_text().splitlines()))
    assert len(stored) == len(expected) == 20
    for known in expected:
        row = stored[known["file"], known["step"]]
        assert (row["kernels"], row["steps"] or 4) == (int(known["kernels"]), 4)
        for column, ours in COLUMNS.items():
            assert 1e3 * row[ours] == pytest.approx(float(known[column]), abs=0.001), (known, column)
    assert cli("compare", "nanogpt-ranks", "--json").json["awaited_rank"] == 0
    assert "it is noise" in cli("compare", "nanogpt-before", "nanogpt-after", "--fail-above", "1%").out


@pytest.mark.parametrize("seed", range(25))
def test_overlapping_kernels_add_up_as_when_counted_one_microsecond_at_a_time(tmp_path, seed):
    rng = random.Random(seed)
    kinds = {
        "matmul": "sm90_gemm",
        "elementwise": "relu",
        "all_gather": "ncclKernel_AllGather",
        "copies": "Memcpy",
    }
    events = [event("user_annotation", f"ProfilerStep#{step}", 100 * step, 100) for step in (1, 2)]
    busy = {step: {kind: set() for kind in kinds} for step in (0, 1, 2)}
    for number in range(rng.randint(8, 40)):
        kind, step = ("matmul", number) if number < 3 else (rng.choice(list(kinds)), rng.randrange(3))
        start, time = 100 * step + rng.randrange(50, 200), rng.randint(1, 30)
        events.append(
            event(
                "gpu_memcpy" if kind == "copies" else "kernel", kinds[kind], start, time, correlation=number
            )
        )
        # Step 0 was launched before the trace began.
        events += [event("cuda_runtime", "launch", 100 * step + rng.randrange(50), 1, correlation=number)] * (
            step > 0
        )
        busy[step][kind] |= set(range(start, start + time))
    rng.shuffle(events)
    found = read(write(tmp_path / "t.json", document(events)))
    whole = {kind: set().union(*(busy[step][kind] for step in busy)) for kind in kinds}
    for totals, times in zip(
        (found.whole, *(s.totals for s in found.steps)), (whole, busy[1], busy[2]), strict=True
    ):
        compute, comm, every = (
            times["matmul"] | times["elementwise"],
            times["all_gather"],
            set().union(*times.values()),
        )
        span = max(every) + 1 - min(every)
        counted = (
            span,
            len(compute),
            len(comm),
            len(comm - compute),
            len(every - compute - comm),
            span - len(every),
        )
        assert [1e6 * time_s for time_s in totals[1:]] == pytest.approx(counted, abs=1e-6)
    for step in found.steps:
        assert sum(row.exposed_s for row in found.classes if row.step == step.step) == pytest.approx(
            step.step_time_s
        )


@pytest.mark.parametrize("seed", range(15))
def test_on_a_cpu_each_microsecond_belongs_to_the_innermost_operator(tmp_path, seed):
    rng, events, innermost = random.Random(seed), [], {}

    def nest(start, end):
        name = f"aten::op{len(events)}"
        events.append(event("cpu_op", name, start, end - start))
        innermost.update(dict.fromkeys(range(start, end), name))
        edges = sorted(rng.sample(range(start, end), min(rng.choice((0, 2, 4, 6)), (end - start) // 2 * 2)))
        for low, high in zip(edges[::2], edges[1::2], strict=True):
            nest(low, high)

    nest(10, 200)
    nest(230, 400)
    rng.shuffle(events)
    found = read(write(tmp_path / "t.json", {"traceEvents": events}))
    owned = list(innermost.values())
    assert {k.kernel: round(1e6 * k.time_s) for k in found.kernels} == {
        name: owned.count(name) for name in owned
    }
    assert (found.whole.idle_s, found.on_device) == (pytest.approx(30e-6), False)


@pytest.mark.parametrize("seed", range(12))
def test_how_a_trace_is_saved_changes_nothing(tmp_path, monkeypatch, seed):
    rng, content = random.Random(seed), traces.trace(steps=2)
    clean = read(write(tmp_path / "a" / "t.json", content))
    text = json.dumps(content, indent=rng.choice([None, 2]), sort_keys=rng.random() < 0.5)
    text = text.replace("\n", rng.choice(["\n", "\r\n"])).replace("cudaLaunchKernel", 'cuda\x01\\"]},')
    if rng.random() < 0.5:
        text = json.dumps(dict(reversed(json.loads(text, strict=False).items())), separators=(",", ":"))
    saved = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    (tmp_path / "t.json").write_bytes(gzip.compress(saved) if rng.random() < 0.5 else saved)
    monkeypatch.setattr(stream, "_PIECE", rng.randint(1, 400))
    assert read(tmp_path / "t.json") == clean


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_trace_is_read_or_refused_by_name(tmp_path, seed):
    rng, content = random.Random(seed), traces.trace(steps=2)
    for _ in range(rng.randint(1, 6)):
        target = rng.choice([content["distributedInfo"], *[rng.choice(content["traceEvents"])] * 3])
        target = (
            target["args"]
            if isinstance(target.get("args"), dict) and target["args"] and rng.random() < 0.6
            else target
        )
        target[rng.choice(list(target))] = rng.choice(
            [None, -1, 0, 1e308, float("nan"), "x", [], [[]], {}, 2**70]
        )
    try:
        found = read(write(tmp_path / "t.json", content))
    except InputError as error:
        assert "t.json, event" in str(error) or "not text" in str(error)
    else:
        assert found.whole.span_s == pytest.approx(sum(found.whole[index] for index in (2, 4, 5, 6)))


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_a_trace_cut_short_stores_nothing(cli, tmp_path, name):
    traces.write_job(tmp_path / "job", ranks=[0])
    path = write(tmp_path / "job" / name, traces.trace(rank=1))
    path.write_bytes(path.read_bytes()[:-300])
    assert "cut short" in cli("ingest", tmp_path / "job", code=2).err
    assert cli("sql", "FROM traces", "--json").json == []


def test_limits_and_other_json_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no kernels and no operators"):
        read(write(tmp_path / "browser.json", {"traceEvents": [event("blink", "paint", 1, 1)]}))
    path = write(tmp_path / "t.json", traces.trace())
    path.write_text(path.read_text().replace('"dur"', "dur", 1))
    with pytest.raises(InputError, match=r"line \d\d: not valid JSON"):
        read(path)
    monkeypatch.setattr(stream, "MAX_TRACE_BYTES", 20_000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read(write(tmp_path / "t.json.gz", traces.trace()))


def test_a_long_trace_is_streamed(tmp_path):
    content = traces.trace(steps=40)
    for each in content["traceEvents"]:
        each["args"]["padding"] = "x" * 30_000
    path = write(tmp_path / "t.json", content)
    tracemalloc.start()
    assert len(read(path).steps) == 40
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n": "matmul",
        "Cijk_Alik_Bljk_BBS_BH_MT256x256x32": "matmul",
        "triton_tem_fused_mm_3": "matmul",
        "triton_poi_fused__scaled_mm_all_reduce_flash_attn_2": "elementwise",
        "cudnn_generated_fort_native_sdpa_sm90_flash_bprop": "attention",
        "void cutlass::device_kernel<GemmUniversal<GroupProblemShape<tuple<int>>>>": "experts",
        "moe_permute_row_map": "experts",
        "void multi_tensor_apply_kernel<AdamFunctor<float>>": "optimizer",
        "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)": "send_recv",
        "rccl_main_kernel": "other_collective",
        "hcom_allReduce__503_0_1": "all_reduce",
        "void deep_ep::intranode::dispatch<8>(int4*)": "all_to_all",
        "void dpsk::ep::internode::combine_recv<1>": "all_to_all",
    }.items(),
)
def test_kernels_are_classed_by_name(name, expected):
    assert kernel_class(name) == expected


def test_steps_are_cut_into_the_terms_of_the_cost_model(tmp_path):
    step = read(write(tmp_path / "t.json", traces.trace(loading_us=2000))).steps[1]
    terms_us = [1e6 * time_s for time_s in (step.step_time_s, *step[4:])]
    assert terms_us == pytest.approx([traces.STEP_US + 2000, 5500, 11000, 300, 700], rel=0.003)


def test_shapes_give_kernel_and_link_samples(tmp_path):
    path = write(tmp_path / "t.json", traces.trace(world_size=16))
    found = read(path)
    [product] = found.kernel_samples
    assert product[:7] == ("matmul", "bf16", 1, *traces.MATMUL, pytest.approx(4000, rel=0.003))
    assert found.link_samples == (LinkSample("all_reduce", 16, 2, 2**27, pytest.approx(700, rel=0.003)),)
    assert read(path, devices_per_node=4).link_samples[0].nodes == 4


def test_a_job_is_stored_once_travels_in_a_bundle_and_is_deleted_whole(cli, tmp_path):
    folder = traces.write_job(tmp_path / "job")
    cli("ingest", folder)
    again = cli("ingest", folder, "--name", "nightly", "--cluster", "east", "--json").json["items"]
    assert [item["status"] for item in again] == ["relabelled"]
    query = "SELECT name, rank, device, count(*) AS n FROM traces JOIN trace_kernels "
    query += "USING (trace_id, name, rank) GROUP BY ALL ORDER BY ALL"
    rows = cli("sql", query, "--json").json
    assert [(row["name"], row["rank"], row["device"]) for row in rows] == [
        ("nightly", n, "h100-sxm-80gb") for n in range(4)
    ]
    cli("bundle", "export", tmp_path / "all.zip")
    cli("delete", "trace", "nightly", "--yes")
    assert cli("sql", "FROM link_samples", "--json").json == cli("sql", query, "--json").json == []
    cli("bundle", "import", tmp_path / "all.zip")
    assert cli("sql", query, "--json").json == rows
