"""Fits engine constants to measured runs, and measures the error on runs left out of the fit."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.accuracy.inference_engines import GENERIC, deployment_kinds, engine_lineage
from pipeline.accuracy.inference_errors import summarise
from pipeline.analytic.inference_passes import demands, phase_tasks, terms
from pipeline.spec.inference import SHARES, Deployment, EngineConstants, total_latency
from pipeline.spec.inference_run import EngineFit

ROBUST_ERROR = 0.05
"""A run that misses by more than this pulls on the fit no harder for it."""
PRIOR_PULL = 0.1
"""Moving a constant by a factor of e costs as much as one run that is this far off."""
FOLDS = 5


class Observation(NamedTuple):
    engine: str
    """As `engine_key` spells it."""
    deployment: Deployment
    total_s: float
    ttft_s: float | None = None


class _Runs:
    """Observations, with the demands of all their passes in one array."""

    def __init__(self, observations: Sequence[Observation], phases: Sequence[NDArray[np.float64]]) -> None:
        self.observations, self.phases = observations, phases
        """Two phases for each observation: its prefill, then its decode."""
        self._demand = np.concatenate(phases, axis=1)
        self._starts = np.cumsum([0, *(phase.shape[1] for phase in phases[:-1])])
        self._generate_len = np.array([run.deployment.generate_len for run in observations])
        self._total_s = np.array([run.total_s for run in observations])
        self._ttft_s = np.array([run.ttft_s or np.nan for run in observations])

    def subset(self, chosen: Sequence[int]) -> "_Runs":
        phases = [self.phases[2 * index + phase] for index in chosen for phase in (0, 1)]
        return _Runs([self.observations[index] for index in chosen], phases)

    def ratios(self, constants: EngineConstants) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Predicted over measured: every total, and each first token that was timed apart."""
        ttft_s, tpot_s = (
            np.add.reduceat(terms(self._demand, constants).seconds, self._starts).reshape(-1, 2).T
        )
        timed_apart = np.isfinite(self._ttft_s) & (self._generate_len > 1)
        return total_latency(ttft_s, tpot_s, self._generate_len) / self._total_s, (ttft_s / self._ttft_s)[
            timed_apart
        ]


def _prepare(observations: Sequence[Observation]) -> _Runs:
    return _Runs(
        observations, [demands(tasks) for run in observations for tasks in phase_tasks(run.deployment)]
    )


def _fit(runs: _Runs, prior: EngineConstants) -> EngineConstants:
    """Robust least squares on logarithms. A constant that no run depends on stays at the prior."""
    from scipy.optimize import least_squares

    start = np.log(prior)
    most = np.where(np.arange(len(prior)) < len(SHARES), 0.0, np.inf)

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        misses = np.log(np.concatenate(runs.ratios(EngineConstants(*np.exp(logs)))))
        softened = misses * np.sqrt(2 / (1 + np.hypot(1, misses / ROBUST_ERROR)))
        return np.concatenate([softened, PRIOR_PULL * (logs - start)])

    found = least_squares(residuals, np.minimum(start, most - 1e-3), bounds=(-np.inf, most), ftol=1e-4)
    return EngineConstants(*(float(f"{value:.4g}") for value in np.exp(found.x)))


def _nearest(engine: str, known: Mapping[str, EngineConstants]) -> EngineConstants | None:
    return next((known[key] for key in engine_lineage(engine) if key in known), None)


def _fit_engines(runs: _Runs, priors: Mapping[str, EngineConstants]) -> dict[str, EngineConstants]:
    fitted = {GENERIC: _fit(runs, priors.get(GENERIC, EngineConstants()))}
    engines = [run.engine for run in runs.observations]
    # An engine starts from its own prior, else from its family, which sorts first, else from all engines.
    for engine in sorted(set(engines) - {GENERIC}):
        prior = priors.get(engine) or _nearest(engine, {**priors, **fitted})
        own = runs.subset([index for index, other in enumerate(engines) if other == engine])
        fitted[engine] = _fit(own, prior or EngineConstants())
    return fitted


def fit_engines(
    observations: Sequence[Observation], priors: Mapping[str, EngineConstants] | None = None
) -> dict[str, EngineConstants]:
    """One set of constants for each engine, and a generic one from all the runs."""
    return _fit_engines(_prepare(observations), priors or {})


class LeftOut(NamedTuple):
    """Each run's signed relative error in total latency, from a fit that did not see its group."""

    engine_known: NDArray[np.float64]
    engine_unknown: NDArray[np.float64]


def row_folds(count: int) -> list[int]:
    """Shuffled, since a sweep's rows repeat with a period."""
    return [int(place) % FOLDS for place in np.random.default_rng(0).permutation(count)]


def left_out_errors(
    observations: Sequence[Observation],
    groups: Sequence[Hashable],
    priors: Mapping[str, EngineConstants] | None = None,
) -> LeftOut:
    """Leaves out each group in turn. There must be two groups at least."""
    runs, errors = _prepare(observations), np.zeros((2, len(observations)))
    for group in set(groups):
        rest = runs.subset([index for index, other in enumerate(groups) if other != group])
        fitted = {**(priors or {}), **_fit_engines(rest, priors or {})}
        for index in (index for index, other in enumerate(groups) if other == group):
            run = runs.subset([index])
            own = _nearest(observations[index].engine, fitted) or fitted[GENERIC]
            errors[:, index] = [run.ratios(constants)[0][0] - 1 for constants in (own, fitted[GENERIC])]
    return LeftOut(*errors)


def fit_with_evidence(
    observations: Sequence[Observation], priors: Mapping[str, EngineConstants] | None = None
) -> tuple[tuple[EngineFit, ...], LeftOut | None]:
    """The fit to all the runs, and the errors with a fifth of them left out at a time (None for one run)."""
    count = len(observations)
    left_out = left_out_errors(observations, row_folds(count), priors) if count > 1 else None
    fits = []
    for engine, constants in fit_engines(observations, priors).items():
        own = [index for index, run in enumerate(observations) if engine in (run.engine, GENERIC)]
        devices = tuple(sorted({observations[index].deployment.device.name for index in own}))
        errors = (
            (left_out.engine_unknown if engine == GENERIC else left_out.engine_known)[own] if left_out else ()
        )
        median = summarise(errors).median
        kinds = sorted({kind for index in own for kind in deployment_kinds(observations[index].deployment)})
        fits.append(
            EngineFit(engine, constants, len(own), devices, median and round(median, 4), kinds=tuple(kinds))
        )
    return tuple(fits), left_out
