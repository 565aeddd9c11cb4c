"""torchtitan's console log. It prints tokens per second and device, and no step time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from math import prod
from pathlib import Path
from statistics import median

from pipeline.ingest.logs.supplied import completed, logged_run
from pipeline.ingest.logs.timings import Printed, Timings, chunks_of, line_start
from pipeline.ingest.text import UNDECODED, without_colours
from pipeline.spec.errors import InputError
from pipeline.spec.run import MeasuredRun, RunSetup
from pipeline.spec.schedule import known_schedule
from pipeline.spec.units import GIB

_STEP = re.compile(
    r"(?<!validate )step:\s*+(\d{1,12})\s++loss:[^\n]{0,120}?memory:\s*+(-?\d{1,6}\.\d+)GiB[^\n]{0,40}?"
    r"[tw]ps:\s*+(\d[\d,]{0,14})\s"
)
_CLOCK = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?")
_COUNT = r"\d[\d,]{0,17}(?<!,)"
_START_UP = re.compile(
    r"Building device mesh with parallelism: (?P<mesh>[\w=, ]{1,200})"
    r"|Building \d-D device mesh with \[(?P<axes>[\w', ]{1,200})\], \[(?P<sizes>[\d, ]{1,100})\]"
    r"|Trainer is initialized with (?P<job>[^\n]{1,400})"
    rf"|Model (?P<model>\S{{1,60}} \S{{1,60}}) size: (?P<parameters>{_COUNT}) total parameters"
    r"|capacity: (?P<device>[^\n]{1,80}?) with [\d.]+GiB"
    r"|Applied (?P<activation_checkpointing>\w{1,40}) activation checkpointing"
    r"|Using pipeline schedule (?P<schedule>\w{1,40}) with (?P<microbatches>\d{1,9}) microbatches"
    r" and (?P<stages>\d{1,9}) stages"
    r"|(?P<start>Training starts at step)"
)
_START_UP_HINTS = (
    "device mesh",
    "is initialized",
    "parameters",
    "capacity",
    "Applied",
    "schedule",
    "starts at",
)
_JOB = {
    "global_batch_size": r"global batch size (\d{1,12})",
    "tokens_per_step": r"(\d{1,15}) tokens per train step",
    "gradient_accumulation_steps": r"gradient accumulation steps (\d{1,9})",
    "seq_len": r"(?:sequence|context) length (\d{1,12})",
}
_DEGREES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
_RANK_LAG = 1000
_MOST_CLOCKED = 1000
_DISAGREEMENT = 0.1


@dataclass
class _Launch:
    facts: dict[str, str] = field(default_factory=dict)
    timings: Timings = field(default_factory=lambda: Timings(_RANK_LAG))
    reserved_gib: float = 0.0
    clocked: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By step, when it was first printed and its tokens per second."""


def is_torchtitan(head: str) -> bool:
    return "[titan]" in head or ("ps:" in head and _STEP.search(head) is not None)


def read_torchtitan(path: Path, supplied: RunSetup) -> tuple[list[MeasuredRun], list[str]]:
    """One run, or several if the job was restarted with other settings."""
    launches = [_Launch()]
    for chunk in map(without_colours, chunks_of(path)):
        at = 0
        for match in _START_UP.finditer(chunk) if any(hint in chunk for hint in _START_UP_HINTS) else ():
            _read_steps(launches[-1], chunk[at : match.start()])
            at, launch, facts = match.end(), launches[-1], _facts(match)
            if len(launch.timings) and any(
                launch.facts.get(name, fact) != fact for name, fact in facts.items()
            ):
                launches.append(_Launch(dict(launch.facts)))
            launches[-1].facts |= facts
            if match["start"]:
                launches[-1].timings.restart()
        _read_steps(launches[-1], chunk[at:])
    names = [f"{path.stem}-{n}" for n in range(1, len(launches) + 1)] if launches[1:] else [path.stem]
    read = [_run(path, name, launch, supplied) for name, launch in zip(names, launches, strict=True)]
    return [run for run, _ in read], [notice for _, notices in read for notice in notices]


def _facts(match: re.Match[str]) -> dict[str, str]:
    facts = {name: UNDECODED.sub("\ufffd", text) for name, text in match.groupdict().items() if text}
    facts.pop("start", None)
    if mesh := facts.pop("mesh", None):
        return dict(re.findall(r"(\w+)=(\d{1,7})", mesh))
    if "axes" in facts:
        sizes = zip(re.findall(r"\w+", facts["axes"]), re.findall(r"\d{1,7}", facts["sizes"]), strict=False)
        named = {"dp_shard" if axis == "dp" else axis: size for axis, size in sizes}
        return dict.fromkeys(_DEGREES, "1") | named
    if job := facts.pop("job", None):
        return {name: found[1] for name, pattern in _JOB.items() if (found := re.search(pattern, job))}
    return facts


def _read_steps(launch: _Launch, text: str) -> None:
    def printed() -> Iterator[Printed]:
        for match in _STEP.finditer(text):
            at, step, rate = line_start(text, match.start()), int(match[1]), float(match[3].replace(",", ""))
            launch.reserved_gib = max(launch.reserved_gib, float(match[2]))
            if rate <= 0:
                continue
            if step not in launch.clocked and len(launch.clocked) < _MOST_CLOCKED:
                clocks = _CLOCK.findall(text, at, match.start())
                if clocks and (moment_s := _seconds(clocks[-1])) is not None:
                    launch.clocked[step] = moment_s, rate
            # The time of one token on one device; the tokens of a step are applied at the end.
            yield Printed(at, step, 1 / rate)

    launch.timings.read(text, printed())


def _seconds(clock: str) -> float | None:
    try:
        return (datetime.fromisoformat(clock) - datetime.min).total_seconds()
    except ValueError:
        return None


def _setup(facts: dict[str, str]) -> RunSetup:
    size = {name: int(text) for name, text in facts.items() if text.isdecimal() and int(text)}
    seq_len = size.get("seq_len")
    global_batch = size.get("global_batch_size") or (seq_len and size.get("tokens_per_step", 0) // seq_len)
    setup = RunSetup(
        "torchtitan", seq_len=seq_len, global_batch=global_batch or None, device=facts.get("device")
    )
    if policy := facts.get("activation_checkpointing", "").lower():
        setup = setup._replace(recompute="full" if "full" in policy else "selective")
    if setup.recompute == "selective":
        setup = setup._replace(recompute_modules="per-op")
    if not any(name in size for name in _DEGREES):
        return setup
    pp, replicas, shards, cp, tp = degrees = [size.get(name, 1) for name in _DEGREES]
    passes = replicas * shards * size.get("gradient_accumulation_steps", 1) * size.get("microbatches", 1)
    return setup._replace(
        devices=prod(degrees),
        tp=tp,
        sp=tp > 1,
        cp=cp,
        ep=size.get("ep", 1),
        etp=size.get("etp") if size.get("ep", 1) > 1 else None,
        pp=pp,
        vpp=max(size.get("stages", pp) // pp, 1),
        dp=replicas * shards,
        schedule=known_schedule(facts.get("schedule", "")) or facts.get("schedule"),
        dp_shard=shards if replicas > 1 and shards > 1 else None,
        zero=3 if shards * cp > 1 else 0,
        micro_batch=(global_batch or 0) // passes or None,
    )


def _clocked_tokens(launch: _Launch) -> float | None:
    """The tokens of one device and step, from the rate and the time between two lines."""
    tokens = [
        rate * (moment_s - earlier_s) / (step - earlier)
        for (earlier, (earlier_s, _)), (step, (moment_s, rate)) in pairwise(launch.clocked.items())
        if step > earlier and moment_s > earlier_s
    ]
    return median(tokens) if tokens else None


def _run(path: Path, name: str, launch: _Launch, supplied: RunSetup) -> tuple[MeasuredRun, list[str]]:
    remarks: list[str] = []
    setup = completed(_setup(launch.facts), supplied, remarks)
    if setup.recompute_modules == "per-op":
        remarks.append(
            "It does not say which selective checkpointing it used; the one by operation is assumed."
        )
    tokens = clocked = _clocked_tokens(launch)
    if setup.global_batch and setup.seq_len and setup.devices:
        tokens = setup.global_batch * setup.seq_len / setup.devices
        if clocked and abs(clocked / tokens - 1) > _DISAGREEMENT:
            remarks.append(
                f"Its step times are {tokens:,.0f} tokens a device over its tps, but its timestamps point to "
                f"{clocked:,.0f} tokens. Check the batch, the sequence length and the devices."
            )
    if tokens is None and len(launch.timings):
        raise InputError(
            f"{path} gives tokens per second, but neither timestamps nor its batch, so a step's time is "
            "unknown. Give --global-batch, --seq-len and --nodes."
        )
    timed = launch.timings.finish(remarks, setup.global_batch, scale=tokens or 1.0)
    if timed.log:
        # The same rates at other times are another run.
        timed = timed._replace(log=replace(timed.log, digest=f"{timed.log.digest}-{clocked or 0:.0f}"))
    measured = timed.measured._replace(step_tokens=tokens)
    if launch.reserved_gib:
        peak = round(launch.reserved_gib * GIB)
        measured = measured._replace(
            peak_memory_bytes=peak, memory_kind="reserved", reserved_memory_bytes=peak
        )
    run, notices = logged_run(path, name, setup, timed._replace(measured=measured), launch.facts, remarks)
    return replace(run, parameters=int(launch.facts.get("parameters", "0").replace(",", "")) or None), notices
