"""`validate` and `calibrate` for training runs, from a file or from the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from pipeline.accuracy.calibration import Observation, fit_corrections
from pipeline.accuracy.defaults import calibrated, calibration_warnings
from pipeline.accuracy.prediction import Basis, Case, build_case, predict
from pipeline.accuracy.scoring import CalibrationResult, Scored, Validation
from pipeline.curves.derive import derive_links
from pipeline.ingest.megatron_log import read_log
from pipeline.ingest.megatron_log_scan import has_log_marks
from pipeline.ingest.runs_csv import read_runs
from pipeline.ingest.text import read_head
from pipeline.spec.calibration import Calibration
from pipeline.spec.curves import LinkPoint
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.problem import Problem
from pipeline.spec.run import MeasuredRun, StoredRun
from pipeline.spec.strategy import Strategy
from pipeline.store.calibrations import load_calibration, save_calibration
from pipeline.store.labels import Labels
from pipeline.store.links import load_links
from pipeline.store.profiles import find_profile, load_curves
from pipeline.store.runs import list_runs
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, find_model, preset_model
from pipeline.workflows.runs import with_labels


@dataclass(frozen=True)
class RunsRequest:
    """Which runs to take, and what to price them from."""

    path: Path | None = None
    """A runs file or a training log. None takes the stored runs."""
    profile: str | None = None
    """Without one: a stored run's own profile, else an estimate."""
    model: str | None = None
    device: str | None = None
    devices_per_node: int | None = None
    """These three stand in for whatever the runs say."""
    cluster: str | None = None
    """Of a file, the cluster that its runs were on. Of stored runs, the only cluster to take."""
    source: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    """These two choose among the runs."""


class _Pricer:
    """Looks up each profile, device and cluster once."""

    def __init__(self, store: Store, calibration: Calibration | None) -> None:
        self.store, self.calibration = store, calibration
        self.notices: list[str] = []
        self.basis = cache(self._basis)
        self.preset = cache(preset_model)

    def case(self, stored: StoredRun) -> Case:
        run, setup = stored.run, stored.run.setup
        basis = self.basis(stored.profile_id, setup.device, run.cluster)
        if not (basis.profile or setup.shape or any(setup.widths)) and run.model:
            setup = setup._replace(shape=self.preset(run.model))
        case = build_case(setup, basis)
        if self.calibration is None:
            return case
        profile = case.problem.profile
        self.notices += calibration_warnings(
            self.calibration,
            device=profile.device,
            cluster=run.cluster or profile.cluster,
            framework=setup.framework or profile.framework,
            framework_version=setup.framework_version or profile.framework_version,
            profile_id=None if profile.source == "estimated" else stored.profile_id,
        )
        runtime = calibrated(case.problem.runtime, self.calibration)
        return case._replace(problem=replace(case.problem, runtime=runtime))

    def score(self, stored: StoredRun) -> Scored:
        try:
            return Scored(stored.run, predict(self.case(stored)), run_id=stored.run_id or None)
        except InputError as error:
            return Scored(stored.run, None, str(error), stored.run_id or None)

    def _basis(self, profile_id: str | None, device_name: str | None, cluster: str | None) -> Basis:
        if profile_id is None:
            device = find_device(device_name, self.store.home) if device_name else None
            return Basis(device, links=self._links(cluster or (device.cluster if device else None)))
        with self.store.read():
            info, curves = find_profile(self.store, profile_id).info, load_curves(self.store, profile_id)
        links = self._links(cluster or info.cluster)
        if device_name and info.device and device_name.lower() != info.device.lower():
            self.notices.append(f"Warning: runs on {device_name} are priced from a profile of {info.device}.")
        return Basis(self._known_device(info.device or device_name), info, curves, links)

    def _links(self, cluster: str | None) -> tuple[LinkPoint, ...]:
        samples = load_links(self.store, cluster) if cluster else ()
        return derive_links(samples) if samples else ()

    def _known_device(self, name: str | None) -> Device | None:
        """A profile needs no spec sheet, so its device may be one that we have never heard of."""
        try:
            return find_device(name, self.store.home) if name else None
        except InputError:
            return None


def price_run(store: Store, run: StoredRun, calibration: str | None = None) -> tuple[Problem, Strategy]:
    """A stored run as the cost model takes it. Raises InputError if it cannot be priced."""
    case = _Pricer(store, None if calibration is None else load_calibration(store, calibration)).case(run)
    return case.problem, case.strategy


def validate_runs(store: Store, request: RunsRequest, calibration: str | None = None) -> Validation:
    pricer = _Pricer(store, None if calibration is None else load_calibration(store, calibration))
    runs, notices = _select(store, request)
    scored = [pricer.score(run) for run in runs]
    return Validation(scored, list(dict.fromkeys(notices + pricer.notices)), calibration)


def calibrate_runs(store: Store, request: RunsRequest, name: str) -> CalibrationResult:
    """Fits from the default constants onwards, and stores the result under `name`."""
    if not name.strip():
        raise InputError("--name is empty. Give the name that --calibration is to take.")
    runs, notices = _select(store, request)
    pricer = _Pricer(store, None)
    scored = [pricer.score(run) for run in runs]
    priced = [(stored, one.prediction) for stored, one in zip(runs, scored, strict=True) if one.prediction]
    timed = [(stored, prediction) for stored, prediction in priced if stored.run.measured.step_time_s]
    if not timed:
        reason = next((f" The first that cannot be priced: {one.reason}" for one in scored if one.reason), "")
        raise InputError(f"No run has both a step_time_s and a setup that can be priced.{reason}")
    fitted = fit_corrections([Observation(prediction, stored.run.measured) for stored, prediction in priced])
    pairs = [(stored, stored.run.setup, prediction.case.problem.profile) for stored, prediction in timed]
    calibration = Calibration(
        name=name,
        corrections=fitted.corrections,
        runs=len(timed),
        error_before=fitted.error_before,
        leave_one_out_error=fitted.leave_one_out_error,
        created_at=datetime.now(UTC).isoformat(),
        profile_id=next((stored.profile_id for stored, _, info in pairs if info.source != "estimated"), None),
        devices=_distinct(info.device for _, _, info in pairs),
        clusters=_distinct(stored.run.cluster or info.cluster for stored, _, info in pairs),
        frameworks=_distinct(setup.framework or info.framework for _, setup, info in pairs),
        framework_versions=_distinct(
            setup.framework_version or info.framework_version for _, setup, info in pairs
        ),
    )
    if save_calibration(store, calibration):
        notices.append(f"The name {name!r} now means this calibration, and no longer the earlier one.")
    before = Validation(scored, list(dict.fromkeys(notices + pricer.notices)))
    return CalibrationResult(calibration, before, [priced[index][0].run for index in fitted.outliers])


def _distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted({name for name in names if name}))


def _select(store: Store, request: RunsRequest) -> tuple[list[StoredRun], list[str]]:
    notices: list[str] = []
    if request.path is None:
        runs = list_runs(store)
        if not runs:
            raise InputError(
                "No measured runs are stored. Name a CSV file or a log, or stagewise ingest one."
            )
        runs = _having("--cluster", request.cluster, runs, [stored.run.cluster for stored in runs])
    else:
        read, notices = _read(request.path)
        runs = [StoredRun("", run) for run in read]
    runs = _having("--source", request.source, runs, [stored.run.source for stored in runs])
    for key, value in request.tags.items():
        runs = _having(f"--tag {key}", value, runs, [stored.run.tags.get(key) for stored in runs])
    if request.device is not None:
        find_device(request.device, store.home)
    if request.devices_per_node is not None and request.devices_per_node < 1:
        raise InputError(f"--devices-per-node is {request.devices_per_node}, but must be at least 1.")
    labels = Labels(
        device=request.device,
        devices_per_node=request.devices_per_node,
        cluster=request.cluster,
        shape=None if request.model is None else find_model(request.model),
    )
    runs = [replace(stored, run=with_labels(stored.run, labels)) for stored in runs]
    if request.profile is None:
        return runs, notices
    found = find_profile(store, request.profile)
    return [replace(stored, profile_id=found.profile_id) for stored in runs], [*notices, *found.notices]


def _read(path: Path) -> tuple[list[MeasuredRun], list[str]]:
    is_log = path.suffix.lower() in (".log", ".out") or has_log_marks(read_head(path))
    return read_log(path) if is_log else read_runs(path)


def _having(
    option: str, wanted: str | None, runs: list[StoredRun], values: Sequence[str | None]
) -> list[StoredRun]:
    if wanted is None:
        return runs
    chosen = [run for run, value in zip(runs, values, strict=True) if (value or "").lower() == wanted.lower()]
    if not chosen:
        raise InputError(f"No run has {option} {wanted!r}.{did_you_mean(wanted, filter(None, values))}")
    return chosen
