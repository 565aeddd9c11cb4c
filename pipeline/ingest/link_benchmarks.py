"""The output of nccl-tests, rccl-tests and hccl_test, as a cluster's measured links."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.ingest.reader import ClusterLinks, Hints, Reader
from pipeline.ingest.table import MAX_NUMBER
from pipeline.ingest.text import read_head, read_lines
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DEVICES, MAX_TABLE_ROWS, check_limit
from pipeline.spec.profile import LinkOp, LinkSample

COLLECTIVES: dict[str, LinkOp] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
"""By the benchmarks' names, without separators."""

_CHOICES = ", ".join(COLLECTIVES.values())
_USUAL_DEVICES_PER_NODE = 8
_NAMES = (
    r"(?<![a-z])(all[_-]?reduce|all[_-]?gatherv?|reduce[_-]?scatterv?|all[_-]?(?:to|2)[_-]?all(?:vc?)?|"
    r"send[_-]?recv|broadcast|reduce|scatter|gather|hypercube)"
)
_IN_FILE_NAME = re.compile(_NAMES + r"(?![a-z])")
_PROGRAM = re.compile(_NAMES + r"_(?:perf|test)(?:_mpi)?(?=\s|$)")
_ANNOUNCED = re.compile(r"Collective test starting:\s*(\w+?)(?:_perf\w*)?(?!\w)")
_NCCL_START = re.compile(r"nThreads?:?\s+\d+\s+nGpus")
_NCCL_HEADER = re.compile(r"\bsize\s+count\s+type\b")
_HCCL_HEADER = re.compile(r"data_size\s*\(Bytes\)", re.IGNORECASE)
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s+(?:Group\s+(\d{1,7})\s+)?Pid\s+\d+\s+on\s+(\S+)")
_NUMBER = r"\d{1,18}(?:\.\d{1,18})?(?:e[+-]?\d{1,2})?"
_NCCL_SIZE = re.compile(
    r"(?<![\w.])(\d{1,18})\s+\d+\s+(?:u?int|half|b?float|double|b?fp?\d)\w*(?:\s+[a-z]\w*)?"
)
_ROOT = re.compile(r"\s+-?\d+")
_NCCL_TIME = re.compile(rf"\s({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})(?=\s|$)")
_HCCL_ROW = re.compile(rf"(?<![\w.])(\d{{1,18}})\s*\|\s*({_NUMBER})\s*\|")
# Lines that look like rows but hold a negative, NaN or otherwise broken time.
_BROKEN_TIME = re.compile(r"[\s|]+(?:-[\d.]+|-?nan|-?inf)[\s|]", re.IGNORECASE)


class _Row(NamedTuple):
    bytes: int
    time_us: float
    algbw: float = 0.0
    busbw: float = 0.0


@dataclass
class _Test:
    """One table of the output, with what the lines above it said."""

    line: int
    name: str | None
    hosts: dict[tuple[int, int], str] = field(default_factory=dict)
    """By (group, rank)."""
    header: tuple[str, ...] = ()
    rows: list[_Row] = field(default_factory=list)
    open_size: int | None = None
    """The size of a row that NCCL's own log lines cut off before its time."""


def read_links(path: Path, hints: Hints) -> list[ClusterLinks]:
    tests = _read_tests(path)
    if not any(test.rows for test in tests):
        raise InputError(f"{path} has no rows of results. The benchmark stopped before its first size.")
    if len({test.header for test in tests if test.rows and not test.name}) > 1:
        raise InputError(f"{path} holds several collectives and names none. Save each in a file of its own.")
    samples = [sample for test in tests for sample in _samples(path, test, hints)]
    return [ClusterLinks(tuple(samples))] if samples else []


def parse_collective(text: str) -> LinkOp:
    name = _plain(text.strip()).removesuffix("perf")
    if name not in COLLECTIVES:
        raise InputError(f"--collective {text!r} is not one of {_CHOICES}.")
    return COLLECTIVES[name]


def _read_tests(path: Path) -> list[_Test]:
    tests: list[_Test] = []
    name, count = None, 0
    for number, line in read_lines(path):
        if tests and tests[-1].header and _take_row(path, number, line, tests[-1]):
            count += 1
            check_limit(str(path), count, MAX_TABLE_ROWS, "rows")
        elif "NCCL INFO" in line and "#" not in line:
            continue
        elif match := _ANNOUNCED.search(line) or _PROGRAM.search(line):
            name = None if "concluded" in line else match[1]
        elif _NCCL_START.search(line):
            tests.append(_Test(number, name))
            name = None
        elif rank := _RANK.search(line):
            if not tests or tests[-1].header:
                tests.append(_Test(number, name))
            tests[-1].hosts[int(rank[2] or 0), int(rank[1])] = rank[3]
        elif header := _NCCL_HEADER.search(line) or _HCCL_HEADER.search(line):
            if not tests or tests[-1].header:
                tests.append(_Test(number, name))
            tests[-1].header, name = tuple(line[header.start() :].split()), None
    return tests


def _take_row(path: Path, number: int, line: str, test: _Test) -> bool:
    """Add the line to the table if it is a row, or a row's rest. In-place times follow, and are not used."""
    is_hccl = test.header[0] != "size"
    line = line.partition(" NCCL ")[0]
    if is_hccl and (match := _HCCL_ROW.search(line)):
        test.rows.append(_Row(int(match[1]), float(match[2])))
        return True
    if size := _NCCL_SIZE.search(line):
        test.open_size, line = int(size[1]), line[size.end() :]
        root = _ROOT.match(line) if "root" in test.header else None
        line = line[root.end() :] if root else line
    if _BROKEN_TIME.match(line[line.find("|") :] if is_hccl else line):
        raise InputError(f"{path}, line {number}: the time is negative or not a number. Remove the row.")
    if test.open_size is not None and (timed := _NCCL_TIME.search(" " + line)):
        test.rows.append(_Row(test.open_size, *map(float, timed.groups())))
        test.open_size = None
        return True
    return False


def _samples(path: Path, test: _Test, hints: Hints) -> list[LinkSample]:
    rows = [row for row in test.rows if 0 < row.bytes <= MAX_NUMBER and row.time_us > 0]
    if not rows:
        hints.notify(f"{path}, line {test.line}: {test.name or 'a test'} has no results, and is left out.")
        return []
    ranks, nodes = _placement(path, test, hints)
    name = _plain(test.name) if test.name else _unnamed_collective(path, rows, ranks, hints)
    if name not in COLLECTIVES or ranks == 1:
        hints.notify(
            f"{path}, line {test.line}: {name} over {ranks} ranks is no link of a plan, and is left out."
        )
        return []
    return [LinkSample(COLLECTIVES[name], ranks, nodes, row.bytes, row.time_us) for row in rows]


def _plain(name: str) -> str:
    return re.sub("[_-]", "", name.lower()).replace("2", "to")


def _unnamed_collective(path: Path, rows: list[_Row], ranks: int, hints: Hints) -> str:
    """Bus over algorithm bandwidth is fixed for each collective, but only all_reduce's value is its own."""
    fastest = max(rows, key=lambda row: row.algbw)
    share = (ranks - 1) / ranks
    factors = {
        "allreduce": 2 * share,
        "allgather": share,
        "reducescatter": share,
        "alltoall": share,
        "sendrecv": 1,
    }
    # Both bandwidths are printed to two decimals.
    possible = [
        name
        for name, factor in factors.items()
        if abs(fastest.busbw - factor * fastest.algbw) <= 0.016 + 0.001 * fastest.busbw
    ]
    if possible == ["allreduce"]:
        return "allreduce"
    in_name = {_plain(name) for name in _IN_FILE_NAME.findall(path.name.lower())}
    name = _plain(hints.collective) if hints.collective else in_name.pop() if len(in_name) == 1 else None
    choices = ", ".join(COLLECTIVES[name] for name in possible or COLLECTIVES)
    if name is None:
        raise InputError(
            f"{path} does not say which collective it timed. Give --collective, one of {choices}."
        )
    if name in COLLECTIVES and possible and name not in possible:
        raise InputError(
            f"{path}: its bus bandwidths are not those of {COLLECTIVES[name]} over {ranks} ranks. "
            f"Give --collective, one of {choices}."
        )
    if not hints.collective:
        hints.notify(f"{path} does not state its collective; {COLLECTIVES.get(name, name)} is from its name.")
    return name


def _placement(path: Path, test: _Test, hints: Hints) -> tuple[int, int]:
    """Ranks and nodes. With NCCL_TESTS_SPLIT each group of ranks runs a collective of its own."""
    listed = {rank for _, rank in test.hosts}
    if listed and max(listed) + 1 == len(listed):
        group = Counter(group for group, _ in test.hosts).most_common(1)[0][0]
        hosts = [host for (other, _), host in test.hosts.items() if other == group]
        return len(hosts), len(set(hosts))
    named_ranks, named_nodes = _placement_in_name(path.name.lower())
    ranks = hints.ranks or named_ranks
    if ranks is None:
        is_named = test.name or hints.collective or _IN_FILE_NAME.search(path.name.lower())
        also = "" if is_named else f" Nor does it name its collective: give --collective, one of {_CHOICES}."
        raise InputError(f"{path} does not list all its ranks. Give --ranks N, and --nodes N if not 1.{also}")
    check_limit(str(path), ranks, MAX_DEVICES, "ranks")
    nodes = hints.nodes or (named_nodes if ranks == named_ranks else None)
    if nodes is None and (hints.devices_per_node or ranks <= _USUAL_DEVICES_PER_NODE):
        nodes = -(-ranks // (hints.devices_per_node or _USUAL_DEVICES_PER_NODE))
    if nodes is None or nodes > ranks:
        raise InputError(
            f"{path} does not say on how many nodes its {ranks} ranks sat. Give --nodes, 1 to {ranks}."
        )
    if not (hints.ranks and hints.nodes):
        hints.notify(
            f"{path} lists no ranks: taken as {ranks} ranks on {nodes} node(s). --ranks and --nodes set them."
        )
    return ranks, nodes


def _placement_in_name(name: str) -> tuple[int | None, int | None]:
    """From a file named like 2x8 (nodes by devices) or 8npu."""
    if grid := re.search(r"(?<![a-z\d])([1-9]\d{0,4})x([1-9]\d?)(?![a-z\d])", name):
        return int(grid[1]) * int(grid[2]), int(grid[1])
    count = re.search(r"(?<![a-z\d])([1-9]\d{0,6})_?(?:npu|gpu|rank)s?(?![a-z])", name)
    return int(count[1]) if count else None, None


def _recognises(file: Path) -> bool:
    head = read_head(file)
    return any(pattern.search(head) for pattern in (_NCCL_START, _NCCL_HEADER, _HCCL_HEADER))


READER = Reader("nccl-tests", _recognises, read_links)
