"""The output of `validate` and `calibrate` for inference runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.accuracy.inference_errors import PricedRun, summarise, summarise_by
from pipeline.report.terminal import notice, percent, print_notes, print_table, say
from pipeline.spec.inference import EngineConstants
from pipeline.spec.inference_run import InferenceCalibration, fits_to_json

_WORST_SHOWN = 5
_ENGINES_SIDE_BY_SIDE = 4
_SETUP_KEYS = ("engine", "model", "device", "tp", "pp", "batch", "input_len", "output_len")


def _run_json(row: int, priced: PricedRun) -> dict[str, Any]:
    run, estimate = priced.run, priced.estimate
    return {
        "row": row,
        "source": run.source,
        **{key: getattr(run.setup, key) for key in _SETUP_KEYS},
        "constants_of": priced.engine,
        "predicted_ttft_ms": estimate and estimate.prefill.time_s * 1e3,
        "predicted_tpot_ms": estimate and estimate.decode.time_s * 1e3,
        "predicted_total_ms": estimate and estimate.total_s * 1e3,
        "measured_total_ms": run.total_ms,
        "error": priced.error,
        "reason": priced.reason,
    }


def validation_json(
    priced: Sequence[PricedRun], notes: Sequence[str], calibration: str | None
) -> dict[str, Any]:
    runs = [_run_json(row, run) for row, run in enumerate(priced, 1)]
    errors = [run.error for run in priced]
    summary: dict[str, Any] = {
        "runs": len(runs),
        "priced": sum(run.reason is None for run in priced),
        "time": summarise(errors)._asdict(),
    }
    for key in ("engine", "source", "device"):
        groups = summarise_by([run[key] for run in runs], errors)
        summary[f"by_{key}"] = {name: {"time": group._asdict()} for name, group in groups.items()}
    return {
        "kind": "inference",
        "calibration": calibration,
        "summary": summary,
        "runs": runs,
        "notes": list(notes),
    }


def calibration_json(
    calibration: InferenceCalibration,
    priced: Sequence[PricedRun],
    left_out_errors: Sequence[float],
    notices: Sequence[str],
) -> dict[str, Any]:
    before, after = summarise(run.error for run in priced), summarise(left_out_errors)
    notes = [
        f"{count} run(s) left out: {reason}" for reason, count in _reasons([run.reason for run in priced])
    ]
    notes += notices
    if untimed := sum(run.reason is None and run.error is None for run in priced):
        notes.append(f"{untimed} run(s) left out: they have no measured total.")
    if after.median is None:
        notes.append("Warning: one run leaves none to check the fit on.")
    elif after.median > (before.median or 0):
        notes.append(
            "Warning: on runs left out of the fit, this calibration does no better than the presets."
        )
    return {
        "kind": "inference",
        "name": calibration.name,
        "runs": before.runs,
        "error_before": before.median,
        "left_out_error": after.median,
        "engines": fits_to_json(calibration.fits),
        "notes": notes,
    }


def _reasons(reasons: Sequence[str | None]) -> list[tuple[str, int]]:
    return Counter(reason for reason in reasons if reason).most_common()


def print_validation(document: Mapping[str, Any]) -> None:
    summary, runs = document["summary"], document["runs"]
    constants = f"the calibration {document['calibration']!r}" if document["calibration"] else "the presets"
    say(f"{summary['runs']:,} inference run(s): {summary['priced']:,} priced with {constants}.")
    if summary["time"]["runs"]:
        groups = {"all": summary["time"]} | {
            f"{key} {name}": group["time"]
            for key in ("engine", "source")
            for name, group in summary[f"by_{key}"].items()
        }
        say()
        print_table(
            ("total latency", "runs", "median error", "90th percentile", "bias"),
            (
                (
                    name,
                    g["runs"],
                    percent(g["median"]),
                    percent(g["p90"]),
                    percent(g["bias"], "+"),
                )
                for name, g in groups.items()
            ),
        )
    compared = sorted((run for run in runs if run["error"] is not None), key=lambda run: -abs(run["error"]))
    _print_runs("The largest errors:", compared[:_WORST_SHOWN])
    _print_runs("Without a measurement:", [run for run in runs if run["error"] is None and not run["reason"]])
    for reason, count in _reasons([run["reason"] for run in runs]):
        notice(f"{count} run(s) not priced: {reason}")
    print_notes(document["notes"])


def _print_runs(title: str, runs: Sequence[Mapping[str, Any]]) -> None:
    if not runs:
        return
    say(f"\n{title}")
    print_table(
        ("row", "model", "device", "tp", "batch", "tokens", "predicted ms", "measured ms", "error"),
        (
            (
                *(run[key] for key in ("row", "model", "device", "tp", "batch")),
                f"{run['input_len']}+{run['output_len']}",
                f"{run['predicted_total_ms']:,.1f}",
                run["measured_total_ms"] and f"{run['measured_total_ms']:,.1f}",
                percent(run["error"], "+"),
            )
            for run in runs
        ),
        left=(1, 2),
    )


def print_calibration(document: Mapping[str, Any]) -> None:
    say(f"Stored the inference calibration {document['name']!r}, fitted to {document['runs']:,} run(s).")
    left_out = (
        f", and {after:.1%} on runs left out of the fit"
        if (after := document["left_out_error"]) is not None
        else ""
    )
    say(f"Median error in total latency: {document['error_before']:.1%} with the presets{left_out}.")
    for first in range(0, len(document["engines"]), _ENGINES_SIDE_BY_SIDE):
        fits = document["engines"][first : first + _ENGINES_SIDE_BY_SIDE]
        rows: list[tuple[object, ...]] = [
            (name, *(f"{fit['constants'][name]:.4g}" for fit in fits)) for name in EngineConstants._fields
        ]
        rows.append(("runs", *(fit["runs"] for fit in fits)))
        rows.append(("error, left out", *(percent(fit["error"]) for fit in fits)))
        say()
        print_table(("constant", *(fit["engine"] for fit in fits)), rows)
    say("\nApply it with --calibration in stagewise infer or stagewise validate.")
    print_notes(document["notes"])
