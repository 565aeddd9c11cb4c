"""Measures or traces a profile on this machine and stores it, or writes the worker out for a cluster."""

import hashlib
import os
import shutil
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.profiler.one_file import worker_source
from pipeline.profiler.worker.folder import block_results, profile_document
from pipeline.profiler.worker.plan import Plan, Point, SweepError, Transfer
from pipeline.profiler.worker.progress import Progress
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError, StagewiseError, missing_extra
from pipeline.spec.rates import KernelSample, median_samples
from pipeline.store.profiles import load_profile
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device
from pipeline.workflows.files import refuse_own_files, write_files, write_whole
from pipeline.workflows.profile_plan import ProfileRequest, Subject, find_subject, kernels_plan, make_plan

if TYPE_CHECKING:
    from pipeline.profiler.worker.sweep import Sweep
    from pipeline.profiler.worker.team import Team

__all__ = ["ProfileOutcome", "ProfileRequest", "run_profile", "write_worker"]

_TRACE_DEVICE = "h100-sxm-80gb"


class PointResult(NamedTuple):
    point: Point
    status: str
    """ok, oom or failed."""
    figures: dict[str, float]
    """By column of blocks.csv. A time is the median of its repeats, or an estimate after a trace."""
    detail: str | None


class ProfileOutcome(NamedTuple):
    profile_id: str
    name: str
    folder: Path | None
    """The native folder with the workers' logs, if it was asked for or some point failed."""
    notes: list[str]
    source: str
    points: list[PointResult]
    link_points: int
    resumed_points: int
    kernels: tuple[KernelSample, ...] = ()
    """Each with the median of its repeats."""


def write_worker(request: ProfileRequest, path: Path, home: Path) -> None:
    if request.trace_only or request.devices or request.output:
        raise InputError(
            "--write-worker excludes --trace-only, --devices and --output. The file takes the last two."
        )
    source = worker_source(
        kernels_plan(request) if request.kernels else make_plan(request, find_subject(request))
    )
    refuse_own_files(path, home)
    try:
        if path.is_file() and b"Stagewise's profiler as one file" not in path.read_bytes()[:200]:
            raise InputError(f"{path} exists and is not a Stagewise worker. Choose another name.")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    write_whole(path, source.encode(), home)


def run_profile(
    store: Store, request: ProfileRequest, on_progress: Callable[[Progress], None] | None = None
) -> ProfileOutcome:
    if request.output:
        refuse_own_files(request.output, store.home)
    if request.kernels:
        return _run_kernels(store, request, on_progress or (lambda _: None))
    subject = find_subject(request)
    notes, device = list(subject.notes), None
    if request.trace_only:
        from pipeline.analytic.estimate import choose_dtype

        device = find_device(request.device or _TRACE_DEVICE, store.home)
        subject = subject._replace(dtype=choose_dtype(device, subject.dtype))
        if not request.device:
            notes.append(f"No --device was given, so the times are estimated for {device.name}.")
    plan = make_plan(request, subject, device.devices_per_node) if device else make_plan(request, subject)
    _check_machine(plan)
    try:
        team = _team(request, plan)
        if team.ranks & (team.ranks - 1):  # A node of 6 devices, say, has its own tp sizes.
            plan = make_plan(request, subject, team.ranks)
        sweep = _prepare(store, request, plan, team, on_progress or (lambda _: None), notes)
    except SweepError as error:
        raise InputError(str(error)) from None
    _run(sweep)
    return _store(store, request, subject, sweep, device, notes)


def _run_kernels(
    store: Store, request: ProfileRequest, on_progress: Callable[[Progress], None]
) -> ProfileOutcome:
    plan, notes = kernels_plan(request), list[str]()
    _check_machine(plan)
    try:
        sweep = _prepare(store, request, plan, _team(request, plan), on_progress, notes)
    except SweepError as error:
        raise InputError(str(error)) from None
    _run(sweep)
    if not any(one["status"] == "ok" for one in sweep.journal.results.values()):
        raise StagewiseError(f"No kernel could be timed, so nothing was stored. See {sweep.folder / 'logs'}.")
    outcome = _store(store, request, None, sweep, None, notes)
    return outcome._replace(kernels=median_samples(load_profile(store, outcome.profile_id).kernels))


def _check_machine(plan: Plan) -> None:
    if find_spec("torch") is None:
        raise missing_extra("megatron" if plan.framework == "megatron" else "profile", "Profiling")
    if plan.framework == "megatron" and not (find_spec("megatron") and find_spec("megatron.core")):
        raise missing_extra("megatron", "--framework megatron")
    checkout = plan.options.get("path") or os.environ.get("ML_PATH") or "."
    if plan.framework == "mindspeed" and not (Path(checkout) / "pretrain_gpt.py").is_file():
        raise InputError(
            f"{Path(checkout).absolute()} has no pretrain_gpt.py. Name the ModelLink or MindSpeed-LLM "
            "checkout with --framework-path or ML_PATH."
        )
    if int(os.environ.get("WORLD_SIZE") or 1) > 1 and "LOCAL_WORLD_SIZE" in os.environ:
        raise InputError("This command starts its own ranks. For torchrun, use the file from --write-worker.")


def _team(request: ProfileRequest, plan: Plan) -> "Team":
    from pipeline.profiler.worker.main import machine_team
    from pipeline.profiler.worker.team import local_team

    if plan.trace:
        return local_team("cpu", 1)
    return machine_team(
        request.devices or (1 if plan.kernels else None),
        cpu_ranks=max((1, *request.tp, *request.ep, *request.etp)),
    )


def _prepare(
    store: Store,
    request: ProfileRequest,
    plan: Plan,
    team: "Team",
    on_progress: Callable[[Progress], None],
    notes: list[str],
) -> "Sweep":
    from pipeline.profiler.worker.sweep import Sweep, refusals

    refused = refusals(plan, team)
    # A default gives way to what the machine can do; a value that the user named does not.
    for axis in ("tp", "cp", "ep", "etp"):
        for value in getattr(request, axis):
            points = [point for point in plan.points() if getattr(point, axis) == value]
            if points and all(point in refused for point in points):
                raise InputError(f"--{axis} {value} cannot be measured: {refused[points[0]]}.")
    if team.kind == "cpu" and not plan.trace:
        notes.append(f"No accelerator was found, so this profile describes {team.ranks} CPU rank(s).")
    # The same sweep finds the same folder, and so resumes.
    key = repr((plan.digest, plan.points(), plan.repeats, plan.links, team.ranks))
    folder = request.output or store.home / "sweeps" / hashlib.sha256(key.encode()).hexdigest()[:12]
    sweep = Sweep(plan, team, folder.absolute() / "stagewise_worker.py", folder, on_progress)
    if request.output:  # The workers write these themselves, since they also run without Stagewise.
        for path in (sweep.program, sweep.journal.path, folder / ".lock", *folder.glob("logs/*")):
            refuse_own_files(path, store.home)
    return sweep


def _run(sweep: "Sweep") -> None:
    try:
        sweep.run(worker_source(sweep.plan))
    except SweepError as error:
        raise StagewiseError(str(error)) from None
    except OSError as error:
        raise StagewiseError(f"Cannot run the sweep in {sweep.folder}: {error.strerror}.") from None
    except KeyboardInterrupt:
        done = sum(task in sweep.journal.results for task in sweep.tasks)
        message = (
            f"Interrupted with {done} of {len(sweep.tasks)} points done. They are kept in {sweep.folder}, "
            "and the same command goes on from there."
        )
        sweep.on_progress(Progress(done, len(sweep.tasks), None, "interrupted", message))
        raise
    results = block_results(sweep.journal)
    for block in sweep.plan.settings:
        own = {point: result for point, result in results.items() if point.block == block}
        if all(result["status"] != "ok" for result in own.values()):
            point, result = next(iter(own.items()))
            advice = (
                "Try a larger --tp or --ep, or a shorter --seq-len. " if result["status"] == "oom" else ""
            )
            raise StagewiseError(
                f"No point of the block {block} could be measured, so nothing was stored. "
                f"{point.describe()}: {result['detail']}\n"
                f"{advice}The workers' logs are in {sweep.folder / 'logs'}."
            )


def _figures(result: dict[str, Any]) -> dict[str, float]:
    times = {column: statistics.median(repeats) for column, repeats in result.get("times", {}).items()}
    return times | {name: size for name, size in result.get("sizes", {}).items() if name != "held_bytes"}


def _store(
    store: Store,
    request: ProfileRequest,
    subject: Subject | None,
    sweep: "Sweep",
    device: Device | None,
    notes: list[str],
) -> ProfileOutcome:
    from pipeline.workflows.ingest import IngestOptions, ingest_paths

    plan, results = sweep.plan, block_results(sweep.journal)
    document = profile_document(plan, sweep.journal)
    points = {
        point: PointResult(point, one["status"], _figures(one), one.get("detail"))
        for point, one in results.items()
    }
    if device and subject:
        from pipeline.ingest.native import folder_texts
        from pipeline.planning.constants import default_efficiency
        from pipeline.profiler.traced import traced_profile

        efficiency = default_efficiency(device)
        profile = traced_profile(plan, document, results, subject.model, subject.images, device, efficiency)
        write_files(sweep.folder, folder_texts(profile), store.home if request.output else None)
        document["notes"] = profile.info.notes
        for block, sharding, micro_batch, seq_len, cost in profile.samples:
            assert cost is not None
            figures = points[Point(block, *sharding, micro_batch, seq_len)].figures
            figures.update(forward_us=cost.forward_us, backward_us=cost.backward_us)
    labels = IngestOptions(
        name=request.name, device=request.device, cluster=request.cluster, tags=request.tags
    )
    ingested = ingest_paths(store, [sweep.folder], labels)
    transfers = {task: one for task, one in sweep.journal.results.items() if isinstance(task, Transfer)}
    notes += [
        f"{task.describe()}: {one['detail']}" for task, one in transfers.items() if one["status"] != "ok"
    ]
    failed = any(result["status"] == "failed" for result in sweep.journal.results.values())
    return ProfileOutcome(
        profile_id=ingested.items[0].id or "",
        name=ingested.items[0].name,
        folder=request.output or _put_away(sweep.folder, keep=failed),
        notes=list(dict.fromkeys([*notes, *document["notes"]])),
        source="estimated" if device else "measured",
        points=list(points.values()),
        link_points=sum(result["status"] == "ok" for result in transfers.values()),
        resumed_points=sweep.resumed,
    )


def _put_away(folder: Path, keep: bool) -> Path | None:
    """A finished sweep must not be resumed: next month's run of the same command is to measure afresh."""
    if keep:
        return folder.rename(folder.with_name(f"{folder.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
    shutil.rmtree(folder, ignore_errors=True)
    return None
