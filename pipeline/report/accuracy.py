"""The output of `validate` and `calibrate` for training runs, as JSON and as tables."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pipeline.accuracy.scoring import (
    RANKED_LAYOUTS,
    CalibrationResult,
    Errors,
    Scored,
    SourceScore,
    Validation,
    mean_regret,
    score_sources,
)
from pipeline.report.runs import describe_layout
from pipeline.report.terminal import duration, gib, notice, percent, print_notes, print_table, say

_ALL_SHOWN = 30
_WORST_SHOWN = 8
_REASONS_SHOWN = 8


def _run_json(row: int, one: Scored) -> dict[str, Any]:
    run, prediction = one.run, one.prediction
    candidate = prediction.candidate if prediction else None
    return {
        "row": row,
        "run_id": one.run_id,
        **{key: getattr(run, key) for key in ("origin", "source", "sweep", "model")},
        "strategy": candidate and candidate.strategy.describe(),
        "layers_per_stage": candidate and candidate.strategy.layers_per_stage,
        "predicted_step_time_s": candidate and candidate.step_time_s,
        "predicted_low_s": candidate and candidate.step_time_low_s,
        "predicted_high_s": candidate and candidate.step_time_high_s,
        "predicted_peak_memory_bytes": candidate and candidate.peak_memory_bytes,
        "fits": prediction and prediction.fits,
        "at_risk": candidate and candidate.at_risk,
        "label": candidate and candidate.label,
        "status": run.measured.status,
        "measured_step_time_s": run.measured.step_time_s,
        "time_error": one.time_error,
        "memory_kind": one.memory_kind,
        "predicted_counter_bytes": prediction and round(prediction.counter_bytes(one.memory_kind)),
        "measured_peak_memory_bytes": run.measured.peak_memory_bytes,
        "memory_error": one.memory_error,
        "assumed": prediction and prediction.case.assumed,
        "reason": one.reason,
    }


def _source_json(score: SourceScore) -> dict[str, Any]:
    return score._asdict() | {
        "time": score.time and score.time._asdict(),
        "memory": {kind: errors._asdict() for kind, errors in score.memory.items()},
        "sweeps": [sweep._asdict() for sweep in score.sweeps],
        "regret": score.regret,
        "verdict_accuracy": score.verdict_accuracy,
    }


def _overall(scores: Sequence[SourceScore]) -> dict[str, Any]:
    medians = [score.time.median for score in scores if score.time]
    counts = ("runs", "priced", "verdicts", "wrong_fits", "wrong_does_not_fit")
    return {
        **{name: sum(getattr(score, name) for score in scores) for name in counts},
        "mean_median_time_error": fmean(medians) if medians else None,
        "regret": mean_regret(sweep for score in scores for sweep in score.sweeps),
    }


def assumptions(scored: Sequence[Scored]) -> list[str]:
    """One phrase per column, as 'zero = 0 (913 runs)'."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for one in scored:
        for column, value in one.prediction.case.assumed.items() if one.prediction else ():
            counts[column][value] += 1
    return [
        f"{column} = " + ", ".join(f"{value} ({_runs(count)})" for value, count in values.most_common())
        for column, values in sorted(counts.items())
    ]


def validation_json(validation: Validation) -> dict[str, Any]:
    scores = score_sources(validation.scored)
    return {
        "kind": "training",
        "calibration": validation.calibration,
        "summary": _overall(scores) | {"by_source": {score.source: _source_json(score) for score in scores}},
        "runs": [_run_json(row, one) for row, one in enumerate(validation.scored, 1)],
        "assumed": assumptions(validation.scored),
        "notes": validation.notices,
    }


def time_table(scores: Sequence[SourceScore]) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
    headers = ("step time", "runs", "median", "90th pct", "bias", "sweeps", "regret")
    rows = [
        (
            score.source,
            *_cells(score.time),
            sum(sweep.layouts >= RANKED_LAYOUTS for sweep in score.sweeps) or None,
            percent(score.regret),
        )
        for score in scores
        if score.time
    ]
    return headers, rows


def memory_table(scores: Sequence[SourceScore]) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
    headers = ("memory", "counter", "runs", "median", "90th pct", "bias", "verdicts", 'wrong "fits"')
    rows: list[tuple[object, ...]] = []
    for score in scores:
        verdicts: tuple[object, ...] = (score.verdicts, score.wrong_fits, score.wrong_does_not_fit)
        counters = [(kind, *_cells(errors)) for kind, errors in score.memory.items()]
        for cells in counters or [(None,) * 5] * bool(score.verdicts):
            rows.append((score.source, *cells, *verdicts))
            verdicts = ("",) * 3
    return (*headers, 'wrong "no fit"'), rows


def _cells(errors: Errors) -> tuple[object, ...]:
    return errors.runs, percent(errors.median), percent(errors.p90), percent(errors.bias, "+")


def _runs(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"


def headline(validation: Validation, scores: Sequence[SourceScore]) -> str:
    overall = _overall(scores)
    constants = (
        f"the calibration {validation.calibration!r}" if validation.calibration else "the default constants"
    )
    text = f"{overall['priced']:,} of {_runs(overall['runs'])} priced, with {constants}."
    if (error := overall["mean_median_time_error"]) is not None:
        text += f" Median error in step time: {error:.1%}{', averaged over sources' * (len(scores) > 1)}."
    if (regret := overall["regret"]) is not None:
        text += (
            f" In sweeps of {RANKED_LAYOUTS} layouts or more, our pick ran {regret:.1%} slower than the best."
        )
    return text


def print_validation(validation: Validation) -> None:
    scores = score_sources(validation.scored)
    say(headline(validation, scores))
    for (headers, rows), left in ((time_table(scores), (0,)), (memory_table(scores), (0, 1))):
        if rows:
            say()
            print_table(headers, rows, left)
    priced = [(row, one) for row, one in enumerate(validation.scored, 1) if one.prediction]
    if len(priced) > _ALL_SHOWN:
        priced = sorted(priced, key=lambda pair: -abs(pair[1].time_error or 0))[:_WORST_SHOWN]
        say("\nThe largest errors in time (--json has every run):")
    elif priced:
        say()
    if priced:
        headers = ("row", "layout", "predicted", "measured", "error", "GiB", "measured", "fits", "status")
        print_table(headers, (_run_cells(row, one) for row, one in priced), left=(1,))
    _print_caveats(validation)


def _run_cells(row: int, one: Scored) -> tuple[object, ...]:
    assert one.prediction
    measured = one.run.measured
    return (
        row,
        describe_layout(one.run.setup),
        duration(one.prediction.step_time_s),
        measured.step_time_s and duration(measured.step_time_s),
        percent(one.time_error, "+"),
        gib(one.prediction.counter_bytes(one.memory_kind)),
        measured.peak_memory_bytes and gib(measured.peak_memory_bytes),
        {True: "yes", False: "no", None: None}[one.prediction.fits],
        measured.status,
    )


def _print_caveats(validation: Validation) -> None:
    if assumed := assumptions(validation.scored):
        notice(
            f"\nAssumed for empty cells: {'; '.join(assumed)}. Any other empty degree of parallelism is 1."
        )
    origins = defaultdict(list)
    for one in validation.scored:
        if one.reason:
            origins[one.reason].append(one.run.origin)
    for reason, places in sorted(origins.items(), key=lambda item: -len(item[1]))[:_REASONS_SHOWN]:
        notice(f"Not priced, {places[0]}{f' and {len(places) - 1:,} more' * (len(places) > 1)}: {reason}")
    if len(origins) > _REASONS_SHOWN:
        notice(f"There are {len(origins) - _REASONS_SHOWN:,} other reasons; validate --json has each run's.")
    print_notes(validation.notices)


def _calibration_notes(result: CalibrationResult) -> list[str]:
    calibration, notes = result.calibration, []
    if result.outliers:
        places = ", ".join(str(run.origin) for run in result.outliers[:_WORST_SHOWN])
        more = ", ..." * (len(result.outliers) > _WORST_SHOWN)
        notes.append(
            f"{_runs(len(result.outliers))} far from the rest had next to no weight: {places}{more}."
        )
    if calibration.leave_one_out_error is None:
        notes.append("Warning: one run leaves none to check the fit on.")
    elif calibration.leave_one_out_error > calibration.error_before:
        notes.append(
            "Warning: on runs left out of the fit, this calibration does no better than the defaults."
        )
    if len(calibration.devices) > 1 or len(calibration.clusters) > 1:
        notes.append(
            "Warning: these runs mix devices or clusters, and one set of corrections serves them all."
        )
    return notes


def calibration_json(result: CalibrationResult) -> dict[str, Any]:
    return {
        "kind": "training",
        **{
            name: value
            for name, value in vars(result.calibration).items()
            if name not in ("fitted_runs", "refitted")
        },
        "corrections": result.calibration.corrections._asdict(),
        "outliers": [run.origin for run in result.outliers],
        "assumed": assumptions(result.before.scored),
        "notes": result.before.notices + _calibration_notes(result),
    }


def print_calibration(result: CalibrationResult) -> None:
    calibration, by = result.calibration, result.calibration.corrections
    say(f"Stored the calibration {calibration.name!r}, fitted to {_runs(calibration.runs)}.")
    left_out = calibration.leave_one_out_error
    after = "" if left_out is None else f", and {left_out:.1%} calibrated (leave-one-out)"
    say(f"Median error in step time: {calibration.error_before:.1%} with the defaults{after}.\n")
    rows = [
        ("compute", f"x {by.compute:.3f}"),
        ("attention, beyond that", f"x {by.attention:.3f}"),
        ("sends between stages", f"x {by.send:.3f}"),
        ("gradient and parameter traffic", f"x {by.sync:.3f}"),
        ("each block's two passes", f"{by.block_overhead_s * 1e3:+.3f} ms"),
        ("each step", f"{by.step_overhead_s * 1e3:+.1f} ms"),
        ("activation memory", f"x {by.activations:.3f}"),
    ]
    print_table(("constant", "correction"), rows)
    say("\nApply it with --calibration in search, simulate, compare or validate.")
    _print_caveats(result.before._replace(notices=result.before.notices + _calibration_notes(result)))
