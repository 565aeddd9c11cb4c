"""Sets predictions beside measurements: errors in time and memory, regret in sweeps, and fit verdicts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from pipeline.accuracy.percentiles import error_percentiles
from pipeline.accuracy.prediction import Prediction
from pipeline.spec.calibration import Calibration
from pipeline.spec.run import MeasuredRun, MemoryKind, RunSetup

RANKED_LAYOUTS = 5
"""A sweep counts toward the mean regret from this many timed layouts on."""
NO_SOURCE = "runs"


class Scored(NamedTuple):
    run: MeasuredRun
    prediction: Prediction | None
    reason: str | None = None
    """Why there is no prediction."""
    run_id: str | None = None
    """Of a stored run."""

    @property
    def time_error(self) -> float | None:
        """Predicted over measured, less 1."""
        measured_s = self.run.measured.step_time_s
        return self.prediction.step_time_s / measured_s - 1 if self.prediction and measured_s else None

    @property
    def memory_kind(self) -> MemoryKind:
        return self.run.measured.memory_kind or "allocated"

    @property
    def memory_error(self) -> float | None:
        """Likewise, against the counter that was read. What a run held when it died is not its peak."""
        measured = self.run.measured
        if not self.prediction or not measured.peak_memory_bytes or measured.status not in ("ok", None):
            return None
        return self.prediction.counter_bytes(self.memory_kind) / measured.peak_memory_bytes - 1


class Validation(NamedTuple):
    scored: list[Scored]
    """In the order of the file, or of the store."""
    notices: list[str]
    calibration: str | None = None


class CalibrationResult(NamedTuple):
    calibration: Calibration
    before: Validation
    """The same runs under the default constants."""
    outliers: list[MeasuredRun]


class Errors(NamedTuple):
    runs: int
    median: float
    p90: float
    """Both of the absolute relative error."""
    bias: float
    """The median of the signed error. Above 0, the predictions are too high."""


class Sweep(NamedTuple):
    sweep: str
    layouts: int
    regret: float
    """How much slower than the measured best our pick ran, among the layouts that were timed."""
    pick_ran_out_of_memory: bool
    """Among all the layouts that we said would fit, the one that we ranked first did not."""


class SourceScore(NamedTuple):
    source: str
    runs: int
    priced: int
    time: Errors | None
    memory: dict[MemoryKind, Errors]
    sweeps: list[Sweep]
    verdicts: int
    """Runs known to have fitted or to have run out of memory."""
    wrong_fits: int
    wrong_does_not_fit: int

    @property
    def regret(self) -> float | None:
        return mean_regret(self.sweeps)

    @property
    def verdict_accuracy(self) -> float | None:
        return 1 - (self.wrong_fits + self.wrong_does_not_fit) / self.verdicts if self.verdicts else None


def summarise(errors: Iterable[float | None]) -> Errors | None:
    signed = [error for error in errors if error is not None]
    return Errors(len(signed), *error_percentiles(signed)) if signed else None


def mean_regret(sweeps: Iterable[Sweep]) -> float | None:
    regrets = [sweep.regret for sweep in sweeps if sweep.layouts >= RANKED_LAYOUTS]
    return fmean(regrets) if regrets else None


def score_sources(scored: Iterable[Scored]) -> list[SourceScore]:
    by_source = defaultdict(list)
    for one in scored:
        by_source[one.run.source or NO_SOURCE].append(one)
    return [_score(source, runs) for source, runs in by_source.items()]


def _score(source: str, scored: Sequence[Scored]) -> SourceScore:
    kinds = dict.fromkeys(one.memory_kind for one in scored)
    memory = {
        kind: summarise(one.memory_error for one in scored if one.memory_kind == kind) for kind in kinds
    }
    verdicts = [
        (one.prediction.fits, one.run.measured.status == "ok")
        for one in scored
        if one.prediction and one.prediction.fits is not None and one.run.measured.status in ("ok", "oom")
    ]
    return SourceScore(
        source=source,
        runs=len(scored),
        priced=sum(one.prediction is not None for one in scored),
        time=summarise(one.time_error for one in scored),
        memory={kind: errors for kind, errors in memory.items() if errors},
        sweeps=_sweeps(scored),
        verdicts=len(verdicts),
        wrong_fits=verdicts.count((True, False)),
        wrong_does_not_fit=verdicts.count((False, True)),
    )


def _job(run: MeasuredRun) -> Hashable:
    """Without a name for their sweep, runs belong together if they do the same work on the same devices."""
    setup = run.setup
    work = (run.model, setup.widths, setup.shape, setup.seq_len, setup.global_batch, setup.dtype)
    return run.sweep or (*work, run.cluster, setup.device, setup.devices, setup.framework_version)


def _sweeps(scored: Sequence[Scored]) -> list[Sweep]:
    jobs = defaultdict(list)
    for one in scored:
        if one.prediction:
            jobs[_job(one.run)].append((one.run, one.prediction))
    return [sweep for runs in jobs.values() if (sweep := _rank(runs))]


def _rank(runs: Sequence[tuple[MeasuredRun, Prediction]]) -> Sweep | None:
    repeats: defaultdict[RunSetup, list[float]] = defaultdict(list)
    for run, _ in runs:
        if run.measured.step_time_s and run.measured.status == "ok":
            repeats[run.setup].append(run.measured.step_time_s)
    if len(repeats) < 2:
        return None
    measured_s = {setup: median(times) for setup, times in repeats.items()}
    predicted_s = {run.setup: prediction.step_time_s for run, prediction in runs}
    pick = min(measured_s, key=predicted_s.__getitem__)
    fitting = [run for run, prediction in runs if prediction.fits and run.measured.status in ("ok", "oom")]
    first = min(fitting, key=lambda run: predicted_s[run.setup], default=None)
    example = runs[0][0]
    name = example.sweep or f"{example.setup.devices} devices, global batch {example.setup.global_batch}"
    regret = measured_s[pick] / min(measured_s.values()) - 1
    return Sweep(name, len(measured_s), regret, first is not None and first.setup not in measured_s)
