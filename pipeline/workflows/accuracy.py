"""`validate` and `calibrate` for training runs, from a file or from the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from pipeline.accuracy.calibration import Observation, fit_corrections
from pipeline.accuracy.scoring import CalibrationResult, Validation
from pipeline.accuracy.usable_runs import check_usable
from pipeline.ingest.inference_runs import looks_like_inference_runs
from pipeline.ingest.logs.formats import log_format, read_any_log
from pipeline.ingest.megatron.run_setup import is_other_model
from pipeline.ingest.runs_csv import read_runs
from pipeline.planning.constants import shipped_constants
from pipeline.spec.calibration import Calibration
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.problem import Problem
from pipeline.spec.run import MeasuredRun, RunSetup, StoredRun
from pipeline.spec.strategy import Strategy
from pipeline.store.calibrations import save_calibration
from pipeline.store.inference import list_inference_runs
from pipeline.store.labels import Labels
from pipeline.store.profiles import find_profile
from pipeline.store.runs import list_runs
from pipeline.store.store import Store
from pipeline.workflows.calibrator import calibrator_for
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.run_pricing import RunPricer
from pipeline.workflows.runs import with_labels, with_preset_device

_MOST_EXPLAINED = 5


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
    memory_limit: str | None = None
    """The budget for the fit verdict. Without one: the device's memory less the reserve."""


def is_inference(store: Store, request: RunsRequest, asked: bool) -> bool:
    """Whether the runs are of inference, which `inference.runs` prices, and not of training."""
    if request.path is None:
        found = asked or (bool(list_inference_runs(store)) and not list_runs(store))
    else:
        found = asked or looks_like_inference_runs(request.path)
    given = [name for name, value in vars(request).items() if value and name != "path"]
    if found and given:
        option = "--" + given[0].replace("_", "-").replace("tags", "tag")
        raise InputError(f"{option} is for training runs, and these are inference runs. Leave it out.")
    return found


def price_run(
    store: Store, run: StoredRun, calibration: str | None = None, notices: list[str] | None = None
) -> tuple[Problem, Strategy]:
    """A stored run as the cost model takes it; `notices` gains any warnings. InputError if it cannot be."""
    pricer = RunPricer(store, calibrator_for(store, calibration))
    case = pricer.case(run)
    if notices is not None:
        notices += pricer.notices
    return case.problem, case.strategy


def validate_runs(store: Store, request: RunsRequest, calibration: str | None = None) -> Validation:
    pricer = RunPricer(store, calibrator_for(store, calibration), request.memory_limit)
    runs, notices = _select(store, request)
    scored = [pricer.score(run) for run in runs]
    priced = ((run, one.prediction) for run, one in zip(runs, scored, strict=True) if one.prediction)
    others = list(filter(None, (pricer.beside_its_plan(run, own, calibration) for run, own in priced)))
    if (more := len(others) - _MOST_EXPLAINED) > 0:
        others[_MOST_EXPLAINED:] = [f"{more:,} more runs are predicted otherwise than their candidates were."]
    return Validation(scored, list(dict.fromkeys(notices + pricer.notices + others)), calibration)


def calibrate_runs(store: Store, request: RunsRequest, name: str) -> CalibrationResult:
    """Fits from the default constants onwards, and stores the result under `name`."""
    if not name.strip():
        raise InputError("--name is empty. Give the name that --calibration is to take.")
    chosen, notices = _select(store, request)
    runs = [stored for stored in chosen if not is_other_model(stored.run)]
    if left_out := [stored.run.name or stored.run_id for stored in chosen if is_other_model(stored.run)]:
        notices.append(
            f"Left out, since they are priced as another model than they trained: {', '.join(left_out)}."
        )
    pricer = RunPricer(store)
    scored = [pricer.score(run) for run in runs]
    priced = [(stored, one.prediction) for stored, one in zip(runs, scored, strict=True) if one.prediction]
    timed = [(stored, prediction) for stored, prediction in priced if stored.run.measured.step_time_s]
    check_usable("step_time_s", (one.time_error for one in scored), (one.reason for one in scored), notices)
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
        constants=_distinct(shipped_constants().fingerprint(one.case.framework) for _, one in timed),
        fitted_runs=tuple(pricer.standalone(stored) for stored, _ in priced),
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
    return [replace(stored, profile_id=found.profile_id, search_id=None) for stored in runs], [
        *notices,
        *found.notices,
    ]


def _read(path: Path) -> tuple[list[MeasuredRun], list[str]]:
    if path.suffix.lower() not in (".log", ".out") and log_format(path) is None:
        return read_runs(path)
    runs, notices = read_any_log(path, RunSetup())
    return [with_preset_device(run) for run in runs], notices


def _having(
    option: str, wanted: str | None, runs: list[StoredRun], values: Sequence[str | None]
) -> list[StoredRun]:
    if wanted is None:
        return runs
    chosen = [run for run, value in zip(runs, values, strict=True) if (value or "").lower() == wanted.lower()]
    if not chosen:
        raise InputError(f"No run has {option} {wanted!r}.{did_you_mean(wanted, filter(None, values))}")
    return chosen
