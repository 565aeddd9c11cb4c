"""Fits a few corrections to a team's runs: robust against an outlier, and pulled toward the defaults."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from pipeline.accuracy.prediction import Prediction, predict
from pipeline.planning.calibrated import corrected
from pipeline.search.chain import Floats
from pipeline.spec.calibration import Corrections
from pipeline.spec.run import Measurement

MOST_LEFT_OUT = 200
"""With more runs than this, the leave-one-out error is taken over an even sample of them."""

_NOISE = 0.03
"""How far a well-predicted run lies from its prediction."""
_QUARTER_WEIGHT = 3.0
"""A run this many times the noise from the fit keeps a quarter of its weight, and soon after none."""
_ROUNDS = 25
_NUDGE = 0.05

# Standard deviations of the priors. The factors' are of logarithms; the overheads' are shares of a step.
_OVERALL = 0.02
"""Narrow, with heavy tails: a cluster is either like those that the defaults know, or anywhere."""
_FACTORS = {"send": 0.4, "sync": 0.6, "attention": 0.3}
_BLOCK_OVERHEAD, _STEP_OVERHEAD = 0.06, 0.015
_ACTIVATIONS = 0.15
_ACTIVATION_RANGE = (0.8, 3.0)
"""Too little memory costs a crashed job, so the fit may lower the prediction only by a little."""
_WIDEST = 3.0
"""No correction but the overall one strays more than this many deviations."""


class Observation(NamedTuple):
    prediction: Prediction
    """With the default constants."""
    measured: Measurement


class Fitted(NamedTuple):
    corrections: Corrections
    error_before: float
    leave_one_out_error: float | None
    outliers: list[int]
    """The positions of the runs that had next to no weight."""


def fit_corrections(observations: Sequence[Observation]) -> Fitted:
    """At least one observation must have a step time."""
    timed = [index for index, one in enumerate(observations) if one.measured.step_time_s]
    runs = [observations[index] for index in timed]
    model = _TimeModel(runs)
    everyone = np.arange(len(runs))
    corrections, weights = model.fit(everyone)

    def error(index: int, by: Corrections) -> float:
        return abs(_repriced(runs[index].prediction, by).step_time_s / float(model.measured_s[index]) - 1)

    sample = range(0, len(runs) * (len(runs) > 1), -(-len(runs) // MOST_LEFT_OUT))
    left_out = [error(index, model.fit(np.delete(everyone, index))[0]) for index in sample]
    return Fitted(
        corrections._replace(activations=_fit_activations(observations)),
        float(np.median(np.abs(model.default_s / model.measured_s - 1))),
        median(left_out) if left_out else None,
        [timed[index] for index in np.flatnonzero(weights < 0.05)],
    )


def _repriced(prediction: Prediction, by: Corrections) -> Prediction:
    return predict(prediction.case, corrected(prediction.case.problem.runtime, by))


class _TimeModel:
    """A step time is linear in each correction for as long as the same stage stays the slowest."""

    def __init__(self, runs: Sequence[Observation]) -> None:
        self.measured_s = np.array([run.measured.step_time_s for run in runs])
        self.default_s = np.array([run.prediction.step_time_s for run in runs])
        nudges = dict.fromkeys(_FACTORS, 1 + _NUDGE) | {"block_overhead_s": 1e-6}
        moved_s = [
            [_repriced(run.prediction, Corrections(**{name: value})).step_time_s for run in runs]
            for name, value in nudges.items()
        ]
        *factors, block = np.array(moved_s) / self.default_s - 1
        self.factor_shares = np.stack(factors, axis=1) / _NUDGE
        self.overhead_shares_per_s = np.stack([block / 1e-6, 1 / self.default_s], axis=1)

    def fit(self, used: np.ndarray) -> tuple[Corrections, Floats]:
        """The corrections, and the weight that each used run ended with."""
        factor_shares, per_s = self.factor_shares[used], self.overhead_shares_per_s[used]
        # Sized for the run that feels them most, so that no overhead can swamp a short step.
        units_s = 1 / np.percentile(per_s, 75, axis=0).clip(1e-9)
        overhead_shares = per_s * units_s

        def model(z: Floats) -> tuple[Floats, Floats]:
            factors = np.exp(z[1:-2])
            ratio = np.maximum(1 + factor_shares @ (factors - 1) + overhead_shares @ z[-2:], 0.1)
            slopes = np.column_stack([ratio, factor_shares * factors, overhead_shares]) / ratio[:, None]
            return z[0] + np.log(ratio), slopes

        wanted = np.log(self.measured_s / self.default_s)[used]
        deviations = np.array([_OVERALL, *_FACTORS.values(), _BLOCK_OVERHEAD, _STEP_OVERHEAD])
        z, weights = _most_probable(model, wanted, deviations, float(np.median(wanted)))
        overall, send, sync, attention = np.exp(z[:-2]).tolist()
        block_s, step_s = (overall * z[-2:] * units_s).tolist()
        return Corrections(
            overall, overall * send, overall * sync, block_s, step_s, attention=attention
        ), weights


def _fit_activations(observations: Sequence[Observation]) -> float:
    rows = [
        (
            prediction.counter_bytes(kind := measured.memory_kind or "allocated"),
            _repriced(prediction, Corrections(activations=1 + _NUDGE)).counter_bytes(kind),
            measured.peak_memory_bytes,
        )
        for prediction, measured in observations
        if measured.peak_memory_bytes and measured.status in ("ok", None)
    ]
    if not rows:
        return 1.0
    default_bytes, moved_bytes, measured_bytes = np.array(rows, dtype=np.float64).T
    shares = (moved_bytes / default_bytes - 1) / _NUDGE

    def model(z: Floats) -> tuple[Floats, Floats]:
        ratio = np.maximum(1 + shares * np.expm1(z[0]), 0.1)
        return np.log(ratio), (shares * np.exp(z[0]) / ratio)[:, None]

    implied = np.median(1 + (measured_bytes / default_bytes - 1) / shares.clip(1e-3)).clip(*_ACTIVATION_RANGE)
    z, _ = _most_probable(
        model, np.log(measured_bytes / default_bytes), np.array([_ACTIVATIONS]), np.log(implied)
    )
    return float(np.exp(z[0]).clip(*_ACTIVATION_RANGE))


def _most_probable(
    model: Callable[[Floats], tuple[Floats, Floats]], wanted: Floats, deviations: Floats, first: float
) -> tuple[Floats, Floats]:
    """The parameters, and each run's weight. `model` gives its values and slopes.

    Runs have the Geman-McClure loss, under which an outlier loses its weight. The first parameter has a
    Cauchy prior, so that runs which agree can take it anywhere; the other priors are normal.
    """
    # SciPy takes half a second to import, which only a fit should pay.
    from scipy.optimize import minimize

    def noise_and_weights(misses: Floats, noise: float | None = None) -> tuple[float, Floats]:
        # With a few runs their own scatter says little, and an outlier would inflate it.
        noise = noise or max(_NOISE, 1.5 * float(np.median(np.abs(misses))))
        return noise, 1 / (1 + (misses / noise / _QUARTER_WEIGHT) ** 2) ** 2

    def loss(scaled: Floats, noise: float) -> tuple[float, Floats]:
        values, slopes = model(scaled * deviations)
        misses = (wanted - values) / noise
        weights = noise_and_weights(wanted - values, noise)[1]
        total = misses**2 @ np.sqrt(weights) + np.log1p(scaled[0] ** 2) + scaled[1:] @ scaled[1:]
        pulls = np.append(scaled[0] / (1 + scaled[0] ** 2), scaled[1:])
        return total / 2, pulls - (weights * misses / noise) @ slopes * deviations

    scaled = np.append(first / deviations[0], np.zeros(len(deviations) - 1))
    bounds = [(None, None), *[(-_WIDEST, _WIDEST)] * (len(deviations) - 1)]
    noise, weights = noise_and_weights(wanted - model(scaled * deviations)[0])
    # The noise is estimated from the misses, so fit again until it settles.
    for _ in range(_ROUNDS):
        scaled = minimize(loss, scaled, args=(noise,), jac=True, method="L-BFGS-B", bounds=bounds).x
        before, (noise, weights) = noise, noise_and_weights(wanted - model(scaled * deviations)[0])
        if abs(noise / before - 1) < 0.01:
            break
    return scaled * deviations, weights
