"""Fits the constants of continuous batching to measured runs, and measures the error on runs left out."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.accuracy.inference_engines import GENERIC, deployment_kinds, engine_lineage
from pipeline.accuracy.inference_errors import summarise
from pipeline.analytic.serving import Load, Replica, steady_state
from pipeline.analytic.serving_steps import StepCosts
from pipeline.analytic.table import share
from pipeline.spec.inference_run import EngineFit
from pipeline.spec.serving import Service, ServingConstants

Array = NDArray[np.float64]
MEASURES = ("tpot", "ttft", "throughput")
_WEIGHTS = np.array([1.0, 0.5, 1.0])[:, None]
"""The first token depends on the benchmark's client as much as on the engine."""
_ROBUST_ERROR = 0.05
"""A run that misses by more than this pulls on the fit no harder for it."""
_SHARED_PULL = 0.2
"""Moving a constant of all engines by a factor of e costs as much as one run that is this far off."""
_FIRST_TOKEN = ("launch_us", "request_overhead_ms", "waiting_steps", "burst_share")
_ENGINE_PULLS = np.array(
    [
        0.1 if name in _FIRST_TOKEN else 0.3 if name.endswith("_us") else 2.0
        for name in ServingConstants._fields
    ]
)
"""The same for one engine. Engines share most of their large kernels, differ somewhat in the small ones,
and differ most in how they take a request in."""
_NUDGE = 1e-4


class ServingObservation(NamedTuple):
    engine: str
    """As `engine_key` spells it."""
    service: Service
    tpot_s: float | None
    ttft_s: float | None
    tokens_per_s: float | None


class ServingRuns:
    """Observations as arrays, so that all are priced at once."""

    def __init__(self, observations: Sequence[ServingObservation]) -> None:
        self.observations = observations
        replicas: dict[tuple[object, ...], Replica] = {}
        rows = []
        for run in observations:
            service, deployment = run.service, run.service.deployment
            key = (deployment, service.step_tokens, service.mixes_prefill)
            replica = replicas.get(key) or replicas.setdefault(key, Replica(service))
            load = replica.load(service.concurrency and share(service.concurrency, deployment.dp))
            loaded = deployment.dp if service.concurrency is None else service.concurrency / load.requests
            rows.append(
                (
                    *replica.costs,
                    *load,
                    run.tpot_s,
                    run.ttft_s,
                    run.tokens_per_s and run.tokens_per_s / loaded,
                )
            )
        self._columns = np.array(rows, dtype=float).T
        self.engines = [run.engine for run in observations]
        self.models = [run.service.deployment.model.name for run in observations]

    def log_ratios(self, logs: Array, chosen: NDArray[np.intp]) -> Array:
        """Predicted over measured, a row for each of `MEASURES`; NaN where it was not measured.

        `logs` has a row for each constant, and a column for each chosen run.
        """
        columns, costs = self._columns[:, chosen], len(StepCosts._fields)
        steady = steady_state(
            StepCosts(*columns[:costs]), Load(*columns[costs:-3]), ServingConstants(*np.exp(logs))
        )
        ratios: Array = np.array([steady.tpot_s, steady.ttft_s, steady.tokens_per_s]) / columns[-3:]
        return np.log(ratios)

    def fit(
        self, chosen: NDArray[np.intp], priors: Mapping[str, ServingConstants]
    ) -> dict[str, ServingConstants]:
        """Robust least squares on logarithms: one shift for all engines, and a smaller one for each."""
        engines = sorted({self.engines[index] for index in chosen} - {GENERIC})
        size, start = (
            len(ServingConstants._fields),
            np.log([_nearest(key, priors) for key in (GENERIC, *engines)]),
        )
        member = np.array(
            [[1, *(self.engines[index] == key for key in engines)] for index in chosen], dtype=float
        )
        own = np.array([[GENERIC, *engines].index(self.engines[index]) for index in chosen])
        # Neighbouring runs are near-copies, so a model with many counts for less than their number.
        counts = Counter(self.models[index] for index in chosen)
        weights = _WEIGHTS * np.array(
            [(counts[self.models[index]] / min(counts.values())) ** -0.25 for index in chosen]
        )
        pulls = np.concatenate([np.full(size, _SHARED_PULL), np.tile(_ENGINE_PULLS, len(engines))])
        shifts = np.zeros((1 + len(engines), size))
        for _ in range(40):
            logs = (start[own] + member @ shifts).T
            misses = self.log_ratios(logs, chosen)
            known = np.isfinite(misses)
            slopes = [
                (self.log_ratios(logs + _NUDGE * unit[:, None], chosen) - misses)[known] / _NUDGE
                for unit in np.eye(size)
            ]
            design = (member[np.nonzero(known)[1], :, None] * np.transpose(slopes)[:, None, :]).reshape(
                known.sum(), -1
            )
            trust = weights[known] ** 2 / np.hypot(1, misses[known] / _ROBUST_ERROR)
            step = np.linalg.solve(
                design.T @ (design * trust[:, None]) + np.diag(pulls**2),
                -design.T @ (trust * misses[known]) - pulls**2 * shifts.ravel(),
            )
            shifts += np.clip(step, -0.5, 0.5).reshape(shifts.shape)
            if np.abs(step).max() < 0.01:
                break
        fitted = np.exp(start + shifts[0] + np.vstack([np.zeros(size), shifts[1:]]))
        return {
            key: ServingConstants(*(float(f"{value:.4g}") for value in values))
            for key, values in zip((GENERIC, *engines), fitted, strict=True)
        }

    def errors(self, chosen: NDArray[np.intp], fitted: Mapping[str, ServingConstants]) -> Array:
        """Signed and relative, a row for each of `MEASURES`."""
        logs = np.log([_nearest(self.engines[index], fitted) for index in chosen]).T
        return np.expm1(self.log_ratios(logs, chosen))

    def left_out_errors(
        self, groups: Sequence[Hashable], priors: Mapping[str, ServingConstants]
    ) -> tuple[Array, Array]:
        """With each group left out in turn: the errors with the run's engine given, and with none."""
        errors = np.full((2, len(MEASURES), len(groups)), np.nan)
        for group in set(groups) if len(set(groups)) > 1 else ():
            inside = np.array([other == group for other in groups])
            fitted, out = self.fit(np.flatnonzero(~inside), priors), np.flatnonzero(inside)
            errors[0][:, out] = self.errors(out, {**priors, **fitted})
            errors[1][:, out] = self.errors(out, {GENERIC: fitted[GENERIC]})
        return errors[0], errors[1]


def _nearest(engine: str, known: Mapping[str, ServingConstants]) -> ServingConstants:
    return next((known[key] for key in engine_lineage(engine) if key in known), ServingConstants())


def fit_serving(
    runs: ServingRuns, groups: Sequence[Hashable], priors: Mapping[str, ServingConstants]
) -> tuple[tuple[EngineFit, ...], dict[str, list[float]]]:
    """The fit to all the runs, and by measure their errors with each group left out, if there are two."""
    left_out = runs.left_out_errors(groups, priors)
    fits = []
    for engine, constants in runs.fit(np.arange(len(groups)), priors).items():
        own = [index for index, other in enumerate(runs.engines) if engine in (other, GENERIC)]
        deployments = [runs.observations[index].service.deployment for index in own]
        errors = _by_measure(left_out[engine == GENERIC][:, own])
        tpot, ttft, throughput = (summarise(errors[name]).median for name in MEASURES)
        fits.append(
            EngineFit(
                engine,
                constants,
                len(own),
                tuple(sorted({deployment.device.name for deployment in deployments})),
                error=tpot and round(tpot, 4),
                ttft_error=ttft and round(ttft, 4),
                throughput_error=throughput and round(throughput, 4),
                kinds=tuple(sorted({kind for each in deployments for kind in deployment_kinds(each)})),
            )
        )
    return tuple(fits), _by_measure(left_out[0])


def _by_measure(errors: Array) -> dict[str, list[float]]:
    return {name: row[np.isfinite(row)].tolist() for name, row in zip(MEASURES, errors, strict=True)}
