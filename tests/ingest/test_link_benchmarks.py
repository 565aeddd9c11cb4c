import random

import pytest

from pipeline.ingest.link_benchmarks import read_links
from pipeline.ingest.reader import Hints
from pipeline.spec.errors import InputError
from pipeline.spec.profile import LinkSample
from tests.ingest.files import nccl_log

FIVE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
TIMES = {2**20: 40.5, 2**30: 4000.25}
HCCL = """data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:
8192              | 764.55         | 0.01                 | success
"""


def read(path, text=None, **hints):
    if text is not None:
        path.write_text(text)
    return [sample for links in read_links(path, Hints(**hints)) for sample in links.samples]


@pytest.mark.parametrize(
    ("name", "ranks", "nodes", "times"),
    [
        ("a100_1x8_old_all_reduce", 8, 1, {"all_reduce": 8159.5}),
        ("a100_1x8_old_all_gather", 8, 1, {"all_gather": 4413.4}),
        ("a100_1x8_old_reduce_scatter", 8, 1, {"reduce_scatter": 4203.0}),
        ("a100_1x8_old_alltoall", 8, 1, {"all_to_all": 4335.5}),
        ("a100_2x8_old_mpirun_all_reduce", 16, 2, {"all_reduce": 16170}),
        (
            "h100_1x8_five_collectives",
            8,
            1,
            zip(FIVE, (4000.82, 2719.60, 2741.51, 2830.00, 2974.51), strict=True),
        ),
        (
            "h100_10x8_five_collectives",
            80,
            10,
            zip(FIVE, (6149.19, 4001.42, 3786.91, 21159.9, 70501.7), strict=True),
        ),
        ("h100_2x1_cut_short", 2, 2, {"all_to_all": 39864.6}),
        ("h100_1x4_all_reduce_info_splits_rows", 4, 1, {"all_reduce": 4551.86}),
        ("hccl_test_8npu_all_reduce_doc_example", 8, 1, {"all_reduce": 2630.20}),
    ],
)
def test_the_public_samples(data, name, ranks, nodes, times):
    samples = read(data / "nccl-tests" / f"{name}.log")
    size = 2**26 if name.startswith("hccl") else 2**30
    assert {s.op: s.time_us for s in samples if 0.99 * size < s.bytes <= size} == dict(times)
    assert {(sample.ranks, sample.nodes) for sample in samples} == {(ranks, nodes)}


@pytest.mark.parametrize("seed", range(60))
def test_prefixes_and_log_lines_that_split_rows_change_nothing(tmp_path, seed):
    rng = random.Random(seed)
    times = {
        2**power: rng.choice([rng.randrange(1, 10**6), round(rng.uniform(1, 9999), 2)])
        for power in range(3, 33, 4)
    }
    nodes, per_node = rng.randint(1, 3), rng.choice([2, 8])
    hosts = [f"{node}a7" for node in range(nodes) for _ in range(per_node)]
    prefix = rng.choice(["", "[1,0]<stdout>:", " 0: ", "node01: ", "2026-03-01 12:00:00.123 "])
    chatter = "0a7:13:13 [0] NCCL INFO AllGather: 1024 8 float Bytes -> time 1.5 2.5 3.5\n"
    lines = []
    for line in nccl_log(times, hosts, "all_gather", root=rng.random() < 0.5).splitlines():
        if line[0] != "#" and rng.random() < 0.5:
            start, end = line.index(" sum ") + 7, line.index("  0  ", line.index(" sum ")) + 3
            start -= 3 * ("-1" not in line)
            line = (chatter + prefix).join([line[:start], line[start:end], line[end:]])
        lines += [prefix + line, *[chatter.strip()] * rng.randrange(2)]
    expected = [LinkSample("all_gather", len(hosts), nodes, *point) for point in times.items()]
    assert read(tmp_path / "out.txt", "\n".join(lines)) == expected


def test_only_all_reduce_is_known_by_its_bandwidths(tmp_path):
    assert read(tmp_path / "all_gather.log", nccl_log(TIMES, factor=1.5))[0].op == "all_reduce"
    old = nccl_log(TIMES, factor=0.75, root=False)
    with pytest.raises(InputError, match="--collective, one of all_gather, reduce_scatter, all_to_all"):
        read(tmp_path / "out.log", old)
    assert read(tmp_path / "out.log", collective="all_to_all")[0].op == "all_to_all"
    assert read(tmp_path / "Reduce-Scatter_2.log", old)[0].op == "reduce_scatter"
    assert read(tmp_path / "echoed.log", "+ ./build/alltoall_perf -b 8\n" + old)[0].op == "all_to_all"
    with pytest.raises(InputError, match="not those of all_reduce"):
        read(tmp_path / "all_reduce.log", old)


def test_two_ranks_cannot_tell_all_reduce_from_a_send(tmp_path):
    with pytest.raises(InputError, match="one of all_reduce, send_recv"):
        read(tmp_path / "out.log", nccl_log(TIMES, "ab"))


def test_split_groups_are_collectives_of_their_own(tmp_path):
    samples = read(tmp_path / "out.log", nccl_log(TIMES, "aabbcc", "all_reduce", groups=2))
    assert samples[0][:3] == ("all_reduce", 3, 3)


def test_other_collectives_and_empty_tests_are_left_out_aloud(tmp_path):
    text = (
        nccl_log(TIMES, name="broadcast") + nccl_log(TIMES, name="sendrecv") + nccl_log({}, name="alltoall")
    )
    notices = []
    assert {sample.op for sample in read(tmp_path / "out.log", text, notify=notices.append)} == {"send_recv"}
    assert "broadcast" in notices[0] and "alltoall has no results" in notices[1]


def test_hccl_asks_for_what_it_does_not_say(tmp_path):
    with pytest.raises(InputError, match=r"--ranks.*--collective"):
        read(tmp_path / "out.log", HCCL)
    with pytest.raises(InputError, match="--nodes"):
        read(tmp_path / "out.log", ranks=16, collective="all_gather")
    given = read(tmp_path / "out.log", ranks=16, nodes=2, collective="all_gather")
    assert (
        given == read(tmp_path / "allgather_2x8.log", HCCL) == [LinkSample("all_gather", 16, 2, 8192, 764.55)]
    )


def test_a_list_of_ranks_with_gaps_is_not_trusted(tmp_path):
    lines = nccl_log(TIMES, name="all_reduce").splitlines(keepends=True)
    with pytest.raises(InputError, match="--ranks"):
        read(tmp_path / "out.log", "".join(line for line in lines if "Rank  1" not in line))


@pytest.mark.parametrize("time", ["-40.5", "nan", "-40"])
def test_a_broken_time_is_refused(tmp_path, time):
    with pytest.raises(InputError, match="line 9: the time is negative or not a number"):
        read(tmp_path / "out.log", nccl_log(TIMES, name="all_reduce").replace("40.5", time))
