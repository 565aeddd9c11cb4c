"""Fits constants to measured runs: Gauss-Newton steps on the logarithms, under a robust loss and priors."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from batch import Batch
from parameters import CENTRES, MEMORY, TIME, Prior
from scipy.special import expit

from pipeline.accuracy.prediction import Prediction
from pipeline.accuracy.scoring import RANKED_LAYOUTS
from pipeline.frameworks.base import Framework, Launchable
from pipeline.planning.constants import BASE, UNFUSED, tables_of
from pipeline.spec.run import MeasuredRun
from pipeline.spec.runtime import Runtime

Tables = dict[str, dict[str, float]]

NOISY = ("nanotron", "ascend-modellink")
"""One timed step, and assumed layouts: their times count little in the fit, and not in the means."""
ODD, ODD_DEVIATION = ("torchao",), 0.3
"""Its devices were held to a lower power, so its speed as a whole is its own."""
NOISE, MOE_NOISE, NOISY_NOISE = 0.03, 0.06, 0.06
"""The error of a run that is predicted well."""
FULL_WEIGHT_RUNS, REPEATS = 40, 2
"""Runs share their errors. So a source counts as at most so many on each device, and a set-up that is
repeated on other releases or sizes as so many."""
REGRET_WEIGHT = 30.0
PICK_SOFTNESS = 0.02
VERDICT_SOFTNESS = 0.04
WRONG_FITS_WEIGHT = 6.0
"""A crashed job costs more than a plan that is passed over."""
SLOPE_STEP = 0.03
LONGEST_STEP = 0.5
SOURCE = "source:"


def family(run: MeasuredRun) -> str:
    """A model cut to fewer layers is the same model."""
    return re.sub(r"-L\d+$", "", run.model or "")


class Fit(ABC):
    """One set of constants and the runs that show them. `x` holds each one's log distance from its prior."""

    def __init__(self, batches: Sequence[Batch], priors: Mapping[str, Prior]) -> None:
        self.batches, self.runs, self.names = batches, [batch.run for batch in batches], list(priors)
        takes = [
            {BASE: "base", SOURCE + batch.run.source: "source"}
            | {
                table: "unfused" if table == UNFUSED else "framework"
                for table in tables_of(batch.framework)
                if not batch.framework.fused_kernels and table != Framework.name
            }
            for batch in batches
        ]
        kinds = {table: kind for own in takes for table, kind in own.items()}
        self.keys = [(t, name) for name in priors for t in sorted(kinds) if getattr(priors[name], kinds[t])]
        self.deviations = np.array([getattr(priors[name], kinds[table]) for table, name in self.keys])
        odd = [(SOURCE + source, "compute_scale") for source in ODD]
        self.deviations[[key in odd for key in self.keys]] = ODD_DEVIATION
        self.most = np.log(
            [priors[name].most / CENTRES[name] if t == BASE else np.inf for t, name in self.keys]
        )
        self.applies = np.array([[table in own for table, _ in self.keys] for own in takes])
        self.name_of = np.array([self.names.index(name) for _, name in self.keys])
        self.shipped = np.array([not table.startswith(SOURCE) for table, _ in self.keys])

    @abstractmethod
    def observe(
        self, prediction: Prediction, run: MeasuredRun, values: Mapping[str, float]
    ) -> tuple[float, ...]:
        """Positive figures, whose logarithms the loss is about."""

    @abstractmethod
    def loss(self, logs: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the curvature of the loss in each of the used runs' logarithms."""

    def tables(self, x: np.ndarray) -> Tables:
        """Without the sources' quirks."""
        tables: Tables = {BASE: dict(CENTRES)}
        for (table, name), distance in zip(self.keys, x.tolist(), strict=True):
            if not table.startswith(SOURCE):
                centre = CENTRES[name] if table == BASE else 1.0
                tables.setdefault(table, {})[name] = centre * float(np.exp(distance))
        return tables

    def linearise(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithms, [run, figure], and their slopes, [run, figure, parameter]."""
        nudges = np.vstack([np.zeros(len(self.names)), -SLOPE_STEP * np.eye(len(self.names))])
        logs = []
        for batch, applies in zip(self.batches, self.applies, strict=True):
            factors = np.exp(np.bincount(self.name_of, x * applies, len(self.names)) + nudges).T
            values = {name: np.full(len(nudges), centre) for name, centre in CENTRES.items()}
            values |= {name: CENTRES[name] * row for name, row in zip(self.names, factors, strict=True)}
            logs.append(
                [
                    self.observe(one, batch.run, {name: values[name][index] for name in MEMORY})
                    for index, one in enumerate(batch.predictions(values))
                ]
            )
        logs = np.log(logs).transpose(0, 2, 1)
        by_name = (logs[..., :1] - logs[..., 1:]) / SLOPE_STEP
        # A factor acts as its base value does, so one trial serves all.
        return logs[..., 0], by_name[..., self.name_of] * self.applies[:, None, :]

    def step(
        self,
        x: np.ndarray,
        at: tuple[np.ndarray, np.ndarray],
        used: np.ndarray,
        longest: float = LONGEST_STEP,
    ) -> np.ndarray:
        """The best constants for the `used` runs, if their logarithms were linear about `x`."""
        logs, slopes = at[0][used], at[1][used]
        flat, found = slopes.reshape(-1, len(x)), x.copy()
        for _ in range(25):
            slope, curvature = (part.ravel() for part in self.loss(logs + slopes @ (found - x), used))
            gradient = flat.T @ slope + found / self.deviations**2
            free = ~((found >= self.most) & (gradient < 0))
            hessian = flat.T @ (flat * curvature[:, None]) + np.diag(self.deviations**-2)
            found[free] -= np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
            found = np.minimum(found, self.most)
        # What only the other runs showed goes back to its prior at once.
        shown = np.abs(flat).max(axis=0) > 1e-9
        return np.clip(found, x - longest, x + longest) * shown

    def weights(self, used: np.ndarray) -> np.ndarray:
        runs = [run for run, keep in zip(self.runs, used, strict=True) if keep]
        setups = [
            (
                run.source,
                family(run),
                *attrgetter("device", "seq_len", "precision", "tp", "pp", "micro_batch")(run.setup),
            )
            for run in runs
        ]
        repeats = Counter(setups)
        own = np.array([min(1, REPEATS / repeats[setup]) for setup in setups])
        _, source = np.unique([run.source + run.setup.device for run in runs], return_inverse=True)
        totals = np.bincount(source, own)
        # A small source counts for more than its runs, but only by half as much again.
        return own * np.clip(FULL_WEIGHT_RUNS / totals, 0, 1.5)[source]


def cauchy(errors: np.ndarray, noise: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The slope and a bound on the curvature of a loss under which an outlier has little pull."""
    curvature = 1 / (noise**2 + errors**2 / 2)
    return errors * curvature, curvature


class TimeFit(Fit):
    """The loss is each run's error, and the regret of a softened pick in each sweep."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        super().__init__([batch for batch in batches if batch.run.measured.step_time_s], TIME)
        self.measured = np.log([run.measured.step_time_s for run in self.runs])
        self.noise = np.array(
            [
                NOISY_NOISE if run.source in NOISY else MOE_NOISE if run.setup.widths.experts else NOISE
                for run in self.runs
            ]
        )
        _, self.sweep, sizes = np.unique(
            [run.sweep for run in self.runs], return_inverse=True, return_counts=True
        )
        best = np.array([self.measured[self.sweep == index].min() for index in range(len(sizes))])
        self.behind = (self.measured - best[self.sweep]) * (sizes >= RANKED_LAYOUTS)[self.sweep]
        self._weights: dict[bytes, np.ndarray] = {}

    def observe(
        self, prediction: Prediction, run: MeasuredRun, values: Mapping[str, float]
    ) -> tuple[float, ...]:
        return (prediction.step_time_s,)

    def loss(self, logs: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if used.tobytes() not in self._weights:
            self._weights[used.tobytes()] = self.weights(used)
        weights, sweep, behind = self._weights[used.tobytes()], self.sweep[used], self.behind[used]
        slope, curvature = cauchy(logs[:, 0] - self.measured[used], self.noise[used])
        chance = np.exp(np.clip((self.measured[used] - behind - logs[:, 0]) / PICK_SOFTNESS, -300, 300))
        chance /= np.bincount(sweep, chance)[sweep]
        pull = REGRET_WEIGHT * chance * (np.bincount(sweep, chance * behind)[sweep] - behind) / PICK_SOFTNESS
        return weights * slope + pull, weights * curvature + np.abs(pull) / PICK_SOFTNESS


class MemoryFit(Fit):
    """For frameworks whose runs give reserved memory. The targets' bytes are counted, not fitted."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        told = {
            batch.framework
            for batch in batches
            if batch.run.measured.memory_kind in ("reserved", "nvidia-smi")
            and not (batch.framework.fused_kernels or issubclass(batch.framework, Launchable))
        }
        usable = [
            one for one in batches if one.run.measured.peak_memory_bytes or one.run.measured.status == "oom"
        ]
        super().__init__([batch for batch in usable if batch.framework in told], MEMORY)

    def observe(
        self, prediction: Prediction, run: MeasuredRun, values: Mapping[str, float]
    ) -> tuple[float, ...]:
        runtime, kind = Runtime(**values), run.measured.memory_kind or "allocated"
        limit_bytes = runtime.allocatable_bytes(prediction.case.problem.profile.device_memory_bytes)
        return prediction.counter_bytes(kind, runtime), prediction.candidate.peak_memory_bytes / limit_bytes

    def loss(self, logs: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ran = np.array([run.measured.status == "ok" for run in self.runs])[used]
        measured = np.log([run.measured.peak_memory_bytes or 1 for run in self.runs])[used]
        counter = np.array(cauchy(logs[:, 0] - measured, 3 * NOISE)) * self.weights(used) * ran
        side, weight = np.where(ran, 1, -1) / VERDICT_SOFTNESS, np.where(ran, 1, WRONG_FITS_WEIGHT) / 2
        wrong, chance = np.logaddexp(0, side * logs[:, 1]), expit(side * logs[:, 1])
        # The loss of a verdict is log(1 + wrong).
        verdict = weight * chance / (1 + wrong) * np.array([side, side**2 / (1 + wrong)])
        return np.stack([counter[0], verdict[0]], axis=1), np.stack([counter[1], verdict[1]], axis=1)
