"""Fits constants to measured runs, through the product's own prediction.

Pricing the runs takes a second and the slopes take thirty times that, so the optimiser works on a linear
model of the logarithms, and the real predictions only judge its steps.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from parameters import CENTRES, MEMORY, NOT_FITTED, TIME, Prior
from scipy.optimize import least_squares

from pipeline.accuracy.prediction import Basis, Prediction, build_case, predict
from pipeline.accuracy.scoring import RANKED_LAYOUTS
from pipeline.frameworks.registry import framework_of
from pipeline.planning.constants import BASE, Constants
from pipeline.spec.run import MeasuredRun
from pipeline.workflows.catalog import find_device

Tables = dict[str, dict[str, float]]

NOISE = 0.03
"""The error of a run that is predicted well."""
FULL_WEIGHT_RUNS = 40
"""A source counts as about this many runs, since its runs share their errors; but no run more than twice."""
MOST_WEIGHT = 2
REGRET_WEIGHT = 10.0
PICK_SOFTNESS = 0.02
VERDICT_SOFTNESS = 0.04
WRONG_FITS_WEIGHT = 6.0
"""A crashed job costs more than a plan that is passed over."""
SLOPE_STEP = 0.03

device_of = cache(find_device)


def predictions(runs: Sequence[MeasuredRun], tables: Tables) -> list[Prediction]:
    constants = Constants(tables)
    return [predict(build_case(run.setup, Basis(device_of(run.setup.device)), constants)) for run in runs]


def robust(errors: np.ndarray) -> np.ndarray:
    """Residuals whose squares sum to the Cauchy loss, under which an outlier has little pull."""
    return np.sign(errors) * np.sqrt(2 * np.log1p(errors**2 / 2))


class Fit(ABC):
    """One set of constants and the runs that show them. `x` holds each one's log distance from its prior."""

    def __init__(self, runs: Sequence[MeasuredRun], priors: Mapping[str, Prior]) -> None:
        self.runs, self.names = runs, list(priors)
        groups = {
            "base": np.array([BASE] * len(runs)),
            "generation": np.array([device_of(run.setup.device).generation for run in runs]),
            "framework": np.array([framework_of(run.setup.framework).name for run in runs]),
        }
        free = [
            (table, name, deviation, groups[kind] == table)
            for name, prior in priors.items()
            for kind, deviation in prior._asdict().items()
            if deviation
            for table in sorted(set(groups[kind].tolist()))
        ]
        self.keys = [(table, name) for table, name, *_ in free]
        self.deviations = np.array([deviation for *_, deviation, _ in free])
        self.applies = np.array([rows for *_, rows in free]).T

    @abstractmethod
    def observe(self, prediction: Prediction, run: MeasuredRun) -> tuple[float, ...]:
        """Positive figures, whose logarithms the loss is about."""

    @abstractmethod
    def loss(self, used: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From the used runs' logarithms to residuals."""

    def tables(self, x: np.ndarray) -> Tables:
        tables: Tables = {BASE: dict(CENTRES), **NOT_FITTED}
        for (table, name), distance in zip(self.keys, x.tolist(), strict=True):
            centre = CENTRES[name] if table == BASE else 1.0
            tables.setdefault(table, {})[name] = centre * float(np.exp(distance))
        return tables

    def logs(self, tables: Tables, used: np.ndarray) -> np.ndarray:
        runs = [run for run, keep in zip(self.runs, used, strict=True) if keep]
        return np.log(list(map(self.observe, predictions(runs, tables), runs)))

    def slopes(self, x: np.ndarray, used: np.ndarray) -> np.ndarray:
        """[run, figure, parameter]. A factor acts as its base value does, so one trial serves all."""
        tables = self.tables(x)
        here, by_name = self.logs(tables, used), {}
        for name in self.names:
            moved = tables | {BASE: tables[BASE] | {name: tables[BASE][name] * np.exp(-SLOPE_STEP)}}
            by_name[name] = (here - self.logs(moved, used)) / SLOPE_STEP
        slopes = np.zeros((len(self.runs), here.shape[1], len(self.keys)))
        slopes[used] = np.stack([by_name[name] for _, name in self.keys], axis=2)
        return slopes * self.applies[:, None, :]

    def improve(
        self, x: np.ndarray, slopes: np.ndarray, used: np.ndarray, steps: int, forced: int = 0
    ) -> tuple[np.ndarray, float]:
        """Levenberg-Marquardt steps on the `used` runs, with slopes that stay as they are."""
        residuals, slopes, damping = self.loss(used), slopes[used], 0.5

        def cost(logs: np.ndarray, at: np.ndarray) -> float:
            return float(np.sum(residuals(logs) ** 2) + np.sum((at / self.deviations) ** 2))

        def linear(step: np.ndarray) -> np.ndarray:
            pulls = (x + step) / self.deviations, damping * step / self.deviations
            return np.concatenate([residuals(logs + slopes @ step), *pulls])

        logs = self.logs(self.tables(x), used)
        for attempt in range(steps):
            trial = x + least_squares(linear, np.zeros_like(x), x_scale=self.deviations, max_nfev=10).x.clip(
                -1, 1
            )
            trial_logs = self.logs(self.tables(trial), used)
            if attempt < forced or cost(trial_logs, trial) < cost(logs, x):
                x, logs = trial, trial_logs
            else:
                damping *= 4
        return x, cost(logs, x)

    def without(self, x: np.ndarray, slopes: np.ndarray, used: np.ndarray) -> np.ndarray:
        """From the solution for all runs to the one for the `used` runs alone."""
        x = x * self.applies[used].any(axis=0)
        # The first step is always taken: to refuse it would keep what the other runs have taught.
        return self.improve(x, slopes, used, steps=3, forced=1)[0]

    def weights(self, used: np.ndarray) -> np.ndarray:
        sources = [run.source for run, keep in zip(self.runs, used, strict=True) if keep]
        sizes = Counter(sources)
        return np.sqrt([min(MOST_WEIGHT, FULL_WEIGHT_RUNS / sizes[source]) for source in sources])


class TimeFit(Fit):
    """The loss is each run's error, and the regret of a softened pick in each sweep."""

    def __init__(self, runs: Sequence[MeasuredRun], noisy: Sequence[str]) -> None:
        super().__init__([run for run in runs if run.measured.step_time_s], TIME)
        self.noise = np.array([NOISE * (3 if run.source in noisy else 1) for run in self.runs])

    def observe(self, prediction: Prediction, run: MeasuredRun) -> tuple[float, ...]:
        return (prediction.step_time_s,)

    def loss(self, used: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        measured = np.log([run.measured.step_time_s for run in self.runs])[used]
        _, sweep, sizes = np.unique(
            np.array([run.sweep for run in self.runs])[used], return_inverse=True, return_counts=True
        )
        best = np.array([measured[sweep == index].min() for index in range(len(sizes))])[sweep]
        weights, noise = self.weights(used), self.noise[used]

        def residuals(logs: np.ndarray) -> np.ndarray:
            chance = np.exp(np.clip((best - logs[:, 0]) / PICK_SOFTNESS, -300, 300))
            regret = np.bincount(sweep, chance * (measured - best)) / np.bincount(sweep, chance)
            ranking = REGRET_WEIGHT * np.sqrt(regret[sizes >= RANKED_LAYOUTS] + 1e-3)
            return np.concatenate([weights * robust((logs[:, 0] - measured) / noise), ranking])

        return residuals


class MemoryFit(Fit):
    """For frameworks whose runs give reserved memory. Megatron-core's bytes are counted, not fitted."""

    def __init__(self, runs: Sequence[MeasuredRun]) -> None:
        told = {run.setup.framework for run in runs if run.measured.memory_kind in ("reserved", "nvidia-smi")}
        usable = [run for run in runs if run.measured.peak_memory_bytes or run.measured.status == "oom"]
        super().__init__([run for run in usable if run.setup.framework in told], MEMORY)

    def observe(self, prediction: Prediction, run: MeasuredRun) -> tuple[float, ...]:
        counter = prediction.counter_bytes(run.measured.memory_kind or "allocated")
        return (
            counter,
            prediction.candidate.peak_memory_bytes / prediction.case.problem.job.memory_limit_bytes,
        )

    def loss(self, used: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        fitted = np.array([run.measured.status == "ok" for run in self.runs])[used]
        measured = np.log([run.measured.peak_memory_bytes or 1 for run in self.runs])[used]
        weights = self.weights(used)

        def residuals(logs: np.ndarray) -> np.ndarray:
            errors = weights * fitted * robust((logs[:, 0] - measured) / (3 * NOISE))
            wrong = np.logaddexp(0, np.where(fitted, 1, -1) * logs[:, 1] / VERDICT_SOFTNESS)
            return np.concatenate([errors, np.sqrt(np.log1p(wrong) * np.where(fitted, 1, WRONG_FITS_WEIGHT))])

        return residuals
